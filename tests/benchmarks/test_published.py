import math
from pathlib import Path

from benchmarks.latin_experiment import Job, plan
from benchmarks.results_page.__main__ import NAMED_TABLE, tables, with_tables

ROOT = Path(__file__).parents[2]


def test_the_plan_finds_each_routers_best_rate_and_repeats_that_one():
    best, done = {"latin": 2.5e-3, "switch": 4e-2}, {}
    while jobs := [job for job in plan(100, done) if job not in done]:
        for job in jobs:
            done[job] = {
                "valid_perplexity": 50 + abs(math.log(job.learning_rate / best.get(job.router, 1e-2)))
            }
    for router, rate in best.items():
        repeats = {job for job in done if (job.router, job.experts, job.top_k) == (router, 8, 1) and job.seed}
        assert repeats == {Job(router, 8, 1, 100, rate, seed) for seed in (1, 2)}
        assert Job(router, 8, 1, 400, rate) in done


def test_the_results_pages_tables_are_what_the_result_files_give():
    written = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert written == with_tables(written)
    assert set(NAMED_TABLE.findall(written)) == set(tables())
