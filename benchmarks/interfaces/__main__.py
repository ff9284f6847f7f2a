"""Each public call and command at its extreme sizes, beside a peer or a limit.

python -m benchmarks.interfaces [library] [growth] [commands]
"""

import sys
import warnings
from importlib import import_module


def milliseconds(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def main(parts):
    warnings.simplefilter("ignore")
    print("| Call | Input | ms | Beside | ms | Ratio |\n| --- | --- | --: | --- | --: | --: |")
    for part in parts:
        for call, given, ours, beside, theirs in import_module(f"benchmarks.interfaces.{part}").rows():
            cells = call, given, milliseconds(ours), beside, milliseconds(theirs), f"{theirs / ours:.3g}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["library", "growth", "commands"])
