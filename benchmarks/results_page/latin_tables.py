"""The Latin experiment in full."""

from collections import Counter

from benchmarks.latin_experiment import ABLATIONS, HEADLINE, SLOW_SWITCH, job_of, plan
from benchmarks.results_page.latin_criteria import (
    COMPARED,
    TEST,
    best_baseline,
    first_seed,
    shape_name,
)
from quadroute.report.comparison import figure_table
from quadroute.report.picture import picture
from quadroute.report.table import Table, cell
from quadroute.report.training_pictures import plot_quality_against_balance

COLUMNS = {
    "rate": ("learning_rate", "g"),
    "test perplexity": (TEST, ".2f"),
    "dropped": ("dropped_fraction", ".1%"),
    "load CV": ("load_cv", ".3f"),
    "max violation": ("max_violation", ".3f"),
    "padding": ("padding_share", ".1%"),
    "auxiliary loss": ("auxiliary_loss", ".3f"),
    "router FLOPs": ("router_flops", ",.0f"),
}


def by_router(columns, text):
    """One row a router, and one column for each mapping from routers to their runs."""
    names = [name for name in COMPARED if any(name in entries for entries in columns.values())]
    rows = [
        [
            name,
            *(
                text(heading, entries[name]) if name in entries else "-"
                for heading, entries in columns.items()
            ),
        ]
        for name in names
    ]
    return Table(["router", *columns], rows)


def not_run(wanted, entries):
    missing = sorted(set(wanted) - set(entries))
    return f" Not run: {', '.join(f'`{name}`' for name in missing)}." if missing else ""


def longer_run(latin):
    long, steps = latin.at(HEADLINE[0], longer=True), latin.results["steps"]
    if "latin" not in long or len(long) < 2:
        return ["Not run."]
    short = {name: first_seed(latin.at(HEADLINE[0])[name]) for name in long}
    orders = [sorted(long, key=lambda name, runs=entries: runs[name].rank(TEST)) for entries in (short, long)]
    verdict = (
        "The order holds." if orders[0] == orders[1] else f"The order changes, to {', '.join(orders[1])}."
    )
    change = long["latin"].change_from(rival := best_baseline(long), TEST)
    columns = {f"{steps:,} steps": short, f"{4 * steps:,} steps": long}
    return [
        f"Test perplexity with {shape_name(HEADLINE[0])}, on seed 0 and at the same rates. {verdict} Latin "
        f"is then {change:+.1%} against "
        f"{rival.router}.{not_run(latin.at(HEADLINE[0]).keys() & set(COMPARED) - {SLOW_SWITCH}, long)}",
        by_router(columns, lambda _, entry: cell(entry.mean(TEST), ".2f")),
    ]


def edge_mark(latin, shape, entry):
    return " †" * latin.at_edge(shape, entry)


def missing_runs(latin):
    """What the plan still wants, by kind. More may follow from those runs."""
    results = latin.results
    done = {job_of(run): run for run in results["runs"]}
    jobs = {job for job in plan(results["steps"], done) if job not in done}
    if not jobs:
        return []
    edges = [
        (shape, entry)
        for shape in latin.shapes
        for entry in latin.at(shape).values()
        if latin.at_edge(shape, entry)
    ]
    tuning = (
        f" In {len(edges)} rows, marked †, the best learning rate is at the edge of those tried, so a "
        f"better one may exist ({', '.join(sorted({entry.router for _, entry in edges}))})."
    )
    return [
        f"**The experiment is incomplete:** at least {len(jobs)} planned runs have not been made. A "
        f"perplexity with no interval is of one seed.{tuning if edges else ''}"
    ]


def shape_table(latin, shape):
    entries = [entry for name in COMPARED if (entry := latin.at(shape).get(name))]
    table = figure_table(entries, COLUMNS)
    rows = [
        [name, str(len(entry.runs)), rate + edge_mark(latin, shape, entry), *rest]
        for (name, rate, *rest), entry in zip(table.rows, entries, strict=True)
    ]
    return Table(["router", "seeds", *table.columns[1:]], rows)


def losses_at_steps(latin):
    entries = [entry for name in COMPARED if (entry := latin.at(HEADLINE[0]).get(name))]
    steps = list(entries[0].runs[0].curves)
    rows = [[entry.router, *(cell(entry.curve(step), ".3f") for step in steps)] for entry in entries]
    return Table(["training loss", *(f"step {step}" for step in steps)], rows)


def ablations(latin, shape):
    entries = [entry for name, entry in latin.at(shape).items() if name.split(",")[0] == "latin"]
    columns = {name: COLUMNS[name] for name in ("test perplexity", "load CV", "max violation")}
    table = figure_table(entries, {**columns, "load CV in eval": ("eval_load_cv", ".3f")})
    return Table([shape_name(shape), *table.columns[1:]], table.rows)


def times(latin, machine):
    routers = dict.fromkeys(row["router"] for row in latin.results["timings"][machine])

    def text(row):
        return f"{row['step_ms']:.3g} ({row['routing_ms']:.2g}, {row['dispatch_ms']:.2g})"

    rows = [[name, *(text(latin.step_ms(machine, shape, name)) for shape in HEADLINE)] for name in routers]
    return Table([machine, *map(shape_name, HEADLINE)], rows)


def scope(latin):
    results = latin.results
    tokens = results["steps"] * 32 * results["model"]["context"]
    return (
        f"The model is tiny and sees {tokens / 1e6:.1f} million tokens of WikiText-2, less than one epoch. "
        "That favours routing by token id, and says nothing of what happens at scale. Changes in "
        "perplexity are paired by seed, with a 95% interval where there are several seeds."
    )


def latin_details(latin):
    results, model = latin.results, latin.results["model"]
    machines = Counter(run["machine"] for run in results["runs"])
    where = " and ".join(f"{count} runs ({machine})" for machine, count in machines.items())
    blocks = [
        "## The Latin experiment",
        "```\npython benchmarks/latin_experiment.py --workers 2\n```",
        f"{where}: {model['layers']} layers of width "
        f"{model['width']}, {model['vocab_size']:,} BPE tokens, {results['steps']:,} steps of 32 x "
        f"{model['context']} tokens. A seed gives the same first weights and batches on any device. "
        "For every router and shape, the learning rate is halved or doubled until validation perplexity "
        f"rises on both sides. `{SLOW_SWITCH}` has Latin's scale on its logits. "
        "Routers with a capacity are padded to it. Perplexity is for each BPE token, on "
        f"{results['corpus']['test_tokens']:,} tokens of the test text. [compare.md](compare.md#results) "
        "defines the other figures.",
    ]
    for shape in (shape for shape in HEADLINE if shape in latin.shapes):
        blocks += [f"### {shape_name(shape)}", shape_table(latin, shape)]
        blocks += [losses_at_steps(latin)] if shape == HEADLINE[0] else []
    shapes = {shape_name(shape): shape for shape in latin.shapes if shape not in HEADLINE}
    others = {name: latin.at(shape) for name, shape in shapes.items()}

    def brief(name, entry):
        return f"{entry.mean(TEST):.2f} ({entry.mean('load_cv'):.3f}){edge_mark(latin, shapes[name], entry)}"

    return [
        *blocks,
        "### Other shapes",
        "Test perplexity, and load CV in brackets; one seed.",
        by_router(others, brief) if others else "Not run.",
        "### Four times the tokens",
        *longer_run(latin),
        "### Ablations",
        "Each at Latin's learning rate; `neither` has no seats and no load term."
        + not_run(ABLATIONS, latin.at(HEADLINE[0])),
        *([table for shape in HEADLINE if len((table := ablations(latin, shape)).rows) > 1] or ["Not run."]),
        "### Time",
        "Milliseconds a training step; in brackets, one layer's routing and dispatch, forward only. On a "
        "GPU the step is one CUDA graph of [earlier Triton kernels](gpu.md#status), while the figures in "
        "brackets include kernel launches.",
        *(times(latin, machine) for machine in results["timings"]),
    ]


def headline(latin):
    def draw(axes):
        entries = latin.at(HEADLINE[0])
        shown = [name for name in COMPARED if name in entries and name not in ("dense", SLOW_SWITCH)]
        plot_quality_against_balance(axes, [entries[name] for name in shown], "test")
        axes.set_title(f"WikiText-2, {shape_name(HEADLINE[0])}: lower left is best")
        for points in axes.containers:
            place = points.lines[0].get_xydata()[0].astype(float)
            axes.annotate(points.get_label(), place, xytext=(0, 7), textcoords="offset points", ha="center")

    return picture("", draw, size=(5.6, 3.2))
