"""Seeded hostile problems with planted optima: count the wrong answers and the refusals on each path.

python -m benchmarks.solver_fuzz [COUNT] [--float32]
"""

import sys
from collections import Counter

from tests.qp.problems import fault, hostile


def main(count=20_000, single=False):
    wrong = 0
    for method in ("direct", "cg"):
        verdicts = Counter()
        for seed in range(count):
            case = hostile(seed)
            solution = (case.solve_in_float32 if single else case.solve)(method=method, check=False)
            verdict = (
                (fault(case, solution.x) or "right") if solution.solved else f"refused, {solution.status}"
            )
            if verdict != "right":
                print(f"{method}, seed {seed}: {verdict}")
            verdicts[verdict] += 1
            wrong += solution.solved and verdict != "right"
        print(method, dict(verdicts))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(
        main(*(int(word) for word in sys.argv[1:] if word != "--float32"), single="--float32" in sys.argv)
    )
