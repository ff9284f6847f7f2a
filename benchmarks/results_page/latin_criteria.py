"""The Latin experiment's runs, and each success criterion judged on them."""

from dataclasses import fields

from benchmarks.latin_experiment import HEADLINE, SLOW_SWITCH
from benchmarks.results_page.wording import if_run, judged
from quadroute.experiments.run import Run
from quadroute.experiments.summary import Entry, best_entries
from quadroute.report.table import Table

LEARNED = ["switch", SLOW_SWITCH, "loss-free", "quantile", "top-k"]
HASHES = ["hash", "hash-balanced"]
BASELINES = [*LEARNED, *HASHES]
COMPARED = ["latin", "latin-position", *BASELINES, "simplex", "simplex, overlap 0.5", "dense"]
TEST = "test_perplexity"


def shape_name(shape):
    return f"{shape[0]} experts, top-{shape[1]}"


class Latin:
    """The Latin experiment's runs, by shape and router."""

    def __init__(self, results):
        self.results = results
        self.shapes = sorted({(run["experts"], run["top_k"]) for run in results["runs"]})

    def at(self, shape, longer=False):
        """Each router's runs at its best learning rate. Dense has no shape, and stands in every one."""
        runs = [
            Run(
                **{f.name: run[f.name] for f in fields(Run) if f.name in run},
                step_ms=None,
                curves=run["loss_at"],
            )
            for run in self.results["runs"]
            if (run["steps"] > self.results["steps"]) == longer
            and ((run["experts"], run["top_k"]) == shape or run["router"] == "dense")
        ]
        return {entry.router: entry for entry in best_entries(runs)}

    def at_edge(self, shape, entry):
        """Whether the entry's learning rate is the lowest or the highest that was tried for it."""
        rates = {
            run["learning_rate"]
            for run in self.results["runs"]
            if run["router"] == entry.router
            and (entry.router == "dense" or (run["experts"], run["top_k"]) == shape)
        }
        return entry.router in COMPARED and entry.runs[0].learning_rate in (min(rates), max(rates))

    def step_ms(self, machine, shape, router):
        timings = self.results["timings"][machine]
        return next(
            row for row in timings if (row["experts"], row["top_k"], row["router"]) == (*shape, router)
        )


def against_switch(entries, figure, style, holds):
    ours, theirs = entries["latin"].mean(figure), entries["switch"].mean(figure)
    return judged(holds(ours, theirs), f"{ours:{style}} against {theirs:{style}}")


def perplexity_against(entry, other, wanted=0.0):
    change = entry.change_from(other, TEST)
    return judged(change.mean <= wanted, f"{change:+.1%} against {other.router}")


def best_baseline(entries):
    """The baseline against which Latin does worst, on the seeds that both have."""
    rivals = [entries[name] for name in [*BASELINES, "dense"] if name in entries] or [entries["switch"]]
    return max(rivals, key=lambda rival: entries["latin"].change_from(rival, TEST).mean)


def first_seed(entry):
    return Entry(tuple(run for run in entry.runs if run.seed == 0))


def latin_criteria(latin):
    checks = {
        "No token dropped, beside Switch": lambda e: against_switch(
            e, "dropped_fraction", ".1%", lambda a, _: a == 0
        ),
        "A tenth of Switch's load CV": lambda e: against_switch(
            e, "load_cv", ".3f", lambda a, b: a <= b / 10
        ),
        "No more router FLOPs than Switch": lambda e: against_switch(
            e, "router_flops", ",.0f", lambda a, b: a <= b
        ),
        "Less padding than Switch": lambda e: against_switch(e, "padding_share", ".1%", lambda a, b: a < b),
        "Perplexity no higher than Switch's": lambda e: perplexity_against(e["latin"], e["switch"]),
        "Perplexity no higher than random hashing's": lambda e: perplexity_against(e["latin"], e["hash"]),
        "Perplexity 2% under the best baseline's": lambda e: perplexity_against(
            e["latin"], best_baseline(e), -0.02
        ),
        "Keyed by position, as first proposed: perplexity no higher than Switch's": lambda e: (
            perplexity_against(e["latin-position"], e["switch"])
        ),
    }
    rows = [[name, *(if_run(check, latin.at(shape)) for shape in HEADLINE)] for name, check in checks.items()]
    for machine in latin.results["timings"]:
        times = [
            [latin.step_ms(machine, shape, name)["step_ms"] for name in ("latin", "switch")]
            for shape in HEADLINE
        ]
        rows.append(
            [
                f"A faster step than Switch ({machine})",
                *(judged(a < b, f"{a / b:.2f} of its time") for a, b in times),
            ]
        )
    return Table(["Default Latin", *map(shape_name, HEADLINE)], rows, labels=4)


def half_the_violation(entries):
    rival = min(entries["loss-free"], entries["quantile"], key=lambda entry: entry.rank("max_violation"))
    ours, theirs = entries["latin"].mean("max_violation"), rival.mean("max_violation")
    return judged(ours <= theirs / 2, f"{ours:.3f} against {theirs:.3f} for {rival.router}")


def many_experts_criteria(latin):
    def share(figure, holds):
        return lambda entries: judged(holds(value := entries["latin"].mean(figure)), f"{value:.2%}")

    checks = {
        "No token dropped": share("dropped_fraction", lambda value: value == 0),
        "Under 2% of tokens forced off their candidates": share(
            "forced_fraction", lambda value: value < 0.02
        ),
        "Half the max violation of loss-free or quantile balancing": half_the_violation,
        "Nine routes in ten agree between training and eval": share(
            "route_agreement", lambda value: value >= 0.9
        ),
    }
    shapes = [(64, 1), (64, 4)]
    rows = [[name, *(if_run(check, latin.at(shape)) for shape in shapes)] for name, check in checks.items()]
    return Table(["Default Latin", *map(shape_name, shapes)], rows, labels=3)


def summary(latin):
    """Latin against the best of each family of baselines, over every shape that has them."""
    shapes = [entries for entries in map(latin.at, latin.shapes) if "switch" in entries]

    def sentence(family, names):
        changes = [
            max(entries["latin"].change_from(entries[name], TEST).mean for name in names if name in entries)
            for entries in shapes
        ]
        wins = sum(change < 0 for change in changes)
        return (
            f"Latin {'beats' if 2 * wins > len(shapes) else 'does not beat'} {family}: its test perplexity "
            f"is {min(changes):+.1%} to {max(changes):+.1%} against the best of them, and lower in {wins} "
            f"of {len(shapes)} shapes."
        )

    return f"{sentence('the learned routers', LEARNED)} {sentence('the token hashes', HASHES)}"
