"""A rehearsal of the GPU run on the CPU, with jobs that go wrong in each way."""

import json

from benchmarks import gpu

MARK = "import os, time, pytest\npytestmark = pytest.mark.gpu\n"
FILES = {
    "pytest.ini": "[pytest]\nmarkers = gpu\n",
    "tests/test_fine.py": MARK + "def test_fine(): pass\n",
    "tests/test_unmarked.py": "def test_unmarked(): assert False\n",
    "tests/test_broken.py": "import no_such_module\n",
    "tests/qp/test_crash.py": MARK + "def test_before(): assert False\ndef test_crash(): os.abort()\n",
    "tests/routers/test_hang.py": MARK + "def test_before(): pass\ndef test_hang(): time.sleep(600)\n",
    "tests/layer/test_fail.py": MARK + "def test_fail(): assert 1 == 2\ndef test_after(): pass\n",
    # It reports what the results file holds while the run is still going.
    "half_done.py": "import json\nprint(json.dumps(json.load(open('out.json'))))\n1 / 0\n",
}


def test_a_failure_a_crash_and_a_hang_are_each_named_and_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    run_tests = gpu.run_tests
    monkeypatch.setattr(
        gpu, "run_tests", lambda file, limit, root: run_tests(file, 6 if "hang" in file else limit, root)
    )
    assert not gpu.run_all(tmp_path / "out.json", {}, seconds=60, root=tmp_path, benchmarks=["half_done"])
    jobs = json.loads((tmp_path / "out.json").read_text())["jobs"]
    assert [(name, job["status"]) for name, job in jobs.items()] == [
        ("tests/layer/test_fail.py", "failed"),
        ("tests/routers/test_hang.py", "timed out"),
        ("tests/qp/test_crash.py", "crashed"),
        ("half_done", "failed"),
        ("tests/test_broken.py", "crashed"),
        ("tests/test_fine.py", "passed"),
    ]
    failed, hung, crashed, benchmark, *_ = jobs.values()
    assert (failed["failed"], failed["passed"]) == (["tests/layer/test_fail.py::test_fail"], 1)
    assert hung["unfinished"] == ["tests/routers/test_hang.py::test_hang"]
    assert crashed["failed"] == ["tests/qp/test_crash.py::test_before"]
    assert crashed["unfinished"] == ["tests/qp/test_crash.py::test_crash"]
    midway = benchmark["rows"][0]["jobs"]
    assert midway["tests/qp/test_crash.py"] == crashed and midway["tests/test_fine.py"]["status"] == "not run"
    assert "ZeroDivisionError" in benchmark["output"]
