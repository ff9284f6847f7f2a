import pytest

from quadroute.runtime.errors import InputError
from quadroute.runtime.output import atomic_file, check_vacant, claimed


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_only_an_empty_or_new_folder_is_vacant(tmp_path):
    check_vacant(tmp_path)
    check_vacant(tmp_path / "new" / "deeper")
    (tmp_path / "file").touch()
    for folder in (tmp_path, tmp_path / "file", tmp_path / "file" / "under"):
        with pytest.raises(InputError):
            check_vacant(folder)


def test_default_folders_are_never_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claimed(None, "compare") as first, claimed(None, "compare") as second:
        assert (first.name, second.name) == ("compare-1", "compare-2")


def test_a_claimed_folder_keeps_other_runs_out_and_is_left_clean(tmp_path):
    with claimed(tmp_path, "train"):
        check_vacant(tmp_path)
        with pytest.raises(InputError, match="another run"), claimed(tmp_path, "train"):
            pass
    assert not list(tmp_path.iterdir())
