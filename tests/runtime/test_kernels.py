import json
import os
import subprocess
import sys

import pytest

SOURCES = {
    "__init__": "",
    "limits": "SHIFT = 1\n",
    "unrelated": "",
    "helpers": """
from quadroute.runtime.kernels import step
from sample import (
    limits,
)

@step
def shifted(x):
    return x + limits.SHIFT
""",
    "entry": """
from quadroute.runtime.kernels import kernel
from sample.helpers import shifted

@kernel
def doubled(x):
    return 2 * shifted(x)
""",
}
PROGRAM = """
import json, sys
from sample import entry, unrelated
print(json.dumps([entry.doubled(3), bool(entry.doubled.stats.cache_hits), "torch" in sys.modules]))
"""


@pytest.fixture
def package(tmp_path):
    (tmp_path / "sample").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "sample" / f"{name}.py").write_text(source)
    return tmp_path / "sample"


def run(package):
    """The kernel's answer in a new process, and whether it came from the cache."""
    env = {
        key: value for key, value in os.environ.items() if key not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    env["HOME"] = str(package.parent / "home")
    printed = subprocess.check_output([sys.executable, "-Bc", PROGRAM], cwd=package.parent, env=env)
    answer, is_cached, has_torch = json.loads(printed)
    assert not has_torch
    return answer, is_cached


def test_the_cache_lasts_until_a_file_that_the_kernel_uses_changes(package):
    assert run(package) == (8, False)
    (package / "unrelated.py").write_text("OTHER = 2\n")
    assert run(package) == (8, True)
    (package / "limits.py").write_text("SHIFT = 2\n")
    assert run(package) == (10, False)


def test_a_kernel_runs_with_nowhere_to_keep_a_cache(package):
    # A file in the way stops even root from making the folder.
    (package / "__pycache__").touch()
    (package.parent / "home").touch()
    assert run(package) == (8, False)
    assert not list(package.parent.rglob("*.nbi"))
