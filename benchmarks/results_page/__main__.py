"""Write docs/results.md and its pictures from the two experiments' result files.

    python -m benchmarks.results_page

Every verdict on the page is computed here from the figures, so a rerun cannot leave a stale one.
"""

import argparse
import textwrap
from pathlib import Path

from benchmarks.results_page.latin_criteria import (
    Latin,
    latin_criteria,
    many_experts_criteria,
    summary,
)
from benchmarks.results_page.latin_tables import headline, latin_details, missing_runs, scope
from benchmarks.results_page.simplex import simplex_section
from benchmarks.results_page.solver import solver_criteria, solver_details
from quadroute.report.results import read_results
from quadroute.report.table import Table, markdown_table
from quadroute.report.training_pictures import objective_against_matvecs


def read_all(folder):
    """The arguments of `page`."""
    latin = Latin(read_results(folder / "latin.json", "latin-experiment"))
    solver = read_results(folder / "solver.json", "solver-experiment")
    return latin, solver, read_results(folder / "simplex.json", "simplex-inference")


def page(latin, solver, inference):
    blocks = [
        "# Results",
        "Each success criterion of the two ideas behind quadroute, met or not, and then the experiments. "
        "`python -m benchmarks.results_page` writes this page from `benchmarks/results/`. "
        "The CPU is an AMD EPYC (Zen 5) with 2 cores.",
        "## Latin routing",
        "![Perplexity against load balance](headline.svg)",
        summary(latin),
        scope(latin),
        *missing_runs(latin),
        latin_criteria(latin),
        many_experts_criteria(latin),
        *simplex_section(latin, inference),
        "## Fitting routers with the solver",
        solver_criteria(solver),
        *latin_details(latin),
        *solver_details(solver),
        "## Data",
        "WikiText-2: Merity, Xiong, Bradbury and Socher (2016), from Wikipedia's contributors, CC BY-SA. "
        "CIFAR-100: Krizhevsky (2009). The scripts look under `QUADROUTE_DATA` for "
        "`wikitext-2/{train,valid,test}.txt`, and for `cifar-100/{train,test}.npz` with `images` and "
        "`labels`: a random 25,000 training and 5,000 test images.",
    ]
    return "\n\n".join(map(markdown, blocks)) + "\n"


def markdown(block):
    if isinstance(block, Table):
        return markdown_table(block)
    return block if "\n" in block else textwrap.fill(block, 115, break_on_hyphens=False)


def main():
    root = Path(__file__).parents[1]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=root / "results")
    parser.add_argument("--docs", type=Path, default=root.parent / "docs")
    arguments = parser.parse_args()
    latin, solver, *others = read_all(arguments.results)
    race = objective_against_matvecs(solver["tasks"][1]["races"]["groups"]["traces"], "")
    files = {
        "results.md": page(latin, solver, *others),
        "headline.svg": headline(latin).svg,
        "solver-race.svg": race.svg,
    }
    for name, content in files.items():
        (arguments.docs / name).write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
