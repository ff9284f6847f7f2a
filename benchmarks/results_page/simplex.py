"""What was measured of `SimplexRouter`: perplexity, inference time, and its off-diagonal terms."""

from benchmarks.results_page.latin_criteria import TEST, perplexity_against
from benchmarks.results_page.wording import if_run, judged
from quadroute.report.table import Table

SHAPE = (8, 2)
CLEAR_GAIN = 1.05  # Runs differ by about this much.
OVERLAP = "simplex, overlap 0.5"


def _perplexity(entries):
    verdict = perplexity_against(entries["simplex"], entries["top-k"], -0.03)
    return f"{verdict}, with {entries['simplex'].mean('active_experts'):.2f} experts active"


def _overlap(entries):
    change = entries[OVERLAP].change_from(entries["simplex"], TEST)
    doubt = "; one seed cannot tell that from noise" if change.margin is None else ""
    return f"`overlap=0.5` changes perplexity by {change:+.1%}{doubt}"


def simplex_section(latin, inference):
    cases = inference["cases"]
    ratios = [case["softmax_ms"] / case["simplex_ms"] for case in cases]
    faster = judged(
        min(ratios) > CLEAR_GAIN,
        f"over {CLEAR_GAIN - 1:.0%} faster in {sum(ratio > CLEAR_GAIN for ratio in ratios)} of {len(ratios)} "
        f"cases, at {min(ratios):.2f} to {max(ratios):.2f} times the speed",
    )
    criteria = [
        ["Perplexity 3% under softmax top-2's", if_run(_perplexity, latin.at(SHAPE))],
        ["A faster layer at inference than softmax top-2", faster],
        ["Do the off-diagonal terms help?", if_run(_overlap, latin.at(SHAPE))],
    ]
    times = [
        [
            case["dtype"],
            f"{case['tokens']:,}",
            *(f"{case[name]:.2f}" for name in ("active", "simplex_ms", "softmax_ms")),
        ]
        for case in cases
    ]
    return [
        "## Exact sparse routing",
        Table(["`SimplexRouter`, 8 experts", "Result"], criteria, labels=2),
        f"`python benchmarks/simplex_inference.py` times one layer of {inference['experts']} experts, width "
        f"{inference['dim']} and hidden width {inference['hidden']:,}, on {inference['threads']} CPU "
        "threads:",
        Table(["type", "tokens", "active experts", "simplex, ms", "top-2, ms"], times),
    ]
