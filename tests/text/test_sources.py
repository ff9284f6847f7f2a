from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest

from quadroute import InputError
from quadroute.text.documents import read_documents
from quadroute.text.sources import find_sources, stamp

TEXTS = ["The first text.", "第二", ""]
ROWS = [{"text": text} for text in TEXTS]
CARD = "# A data set\n" * 100


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def texts(text, column=None):
    return [document.text.strip() for document in read_documents(text, column)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: TEXTS,
        lambda: tuple(ROWS),
        lambda: iter(ROWS),
        lambda: pandas.DataFrame(ROWS),
        lambda: pandas.DataFrame(ROWS, index=[5, 3, 9]).assign(odd=[1, "a", None]),
        lambda: pandas.Series([*TEXTS, None]),
        lambda: pyarrow.Table.from_pylist(ROWS),
        lambda: pyarrow.RecordBatch.from_pylist(ROWS),
        lambda: datasets.Dataset.from_list(ROWS),
    ],
    ids=["strings", "rows", "iterator", "frame", "untidy frame", "series", "table", "batch", "dataset"],
)
def test_text_in_memory_can_be_read_again_and_again(make):
    sources = find_sources(make())
    assert texts(sources) == texts(sources) == TEXTS[:2]


def test_rows_are_stamped_by_what_they_hold():
    first, same, other = (stamp(*find_sources(rows)) for rows in (ROWS, iter(ROWS), ROWS[1:]))
    assert first == same != other


@pytest.mark.parametrize("name", ["absent", "my notes.txt", "my folder/absent"])
def test_a_misspelt_name_is_not_taken_for_text(name):
    write({"a.txt": "a", "my folder/b.txt": "b"})
    with pytest.raises(InputError, match=f"{name}: no such file"):
        find_sources(["a.txt", name])


def test_splits_in_a_mapping_are_refused():
    with pytest.raises(InputError, match="pick one split"):
        find_sources({"train": ROWS})


def test_a_data_sets_folder_gives_its_data_and_not_its_card():
    write({"set/README.md": CARD, "set/LICENSE.txt": CARD, "set/dataset_infos.json": "{}"})
    write({"set/load.py": "import csv"})
    write({"set/data/train.json": '[{"text": "one"}]', "set/data/valid.csv": "text\ntwo"})
    assert texts("set") == ["one", "two"]


def test_the_hubs_card_is_left_out_beside_plain_text_too():
    write({"set/README.md": f"---\nlicense: mit\n---\n{CARD}", "set/a.txt": "one"})
    assert texts("set") == ["one"]


def test_a_readme_is_read_alone_only_if_nothing_is_beside_it():
    write({"set/README.md": "About"})
    assert texts("set") == ["About"]
    write({"set/wiki.train.raw": "The data"})
    with pytest.raises(InputError, match="name the files"):
        texts("set")


def test_a_folder_that_the_datasets_library_saved_is_read():
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("set")
    assert texts("set") == TEXTS[:2]


@pytest.mark.parametrize(("name", "message"), [("data.json", "keys 'body'"), ("data.zip", "unpack it")])
def test_data_that_cannot_be_read_is_not_passed_over_for_the_card(name, message):
    write({"set/README.md": CARD, f"set/{name}": '{"body": "one"}'})
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        texts("set")


def test_a_folder_of_code_keeps_its_readme_and_says_what_it_leaves_out(capsys):
    write({"code/README.md": "About", "code/a.py": "x = 1\n" * 20, "code/package.json": '{"name": "a"}'})
    write({"code/b.csv": "text\none"})
    assert [path.name for path in find_sources("code")] == ["README.md", "a.py", "b.csv"]
    assert "package.json" in capsys.readouterr().err


def test_links_are_followed_once_and_a_broken_one_is_refused():
    write({"corpus/a.txt": "a", "shard/b.txt": "b", "blobs/0f3": '{"text": "c"}'})
    for link, target in {"more": "../shard", "loop": ".", "z.jsonl": "../blobs/0f3"}.items():
        Path("corpus", link).symlink_to(target)
    assert texts("corpus") == ["a", "b", "c"]
    Path("blobs/0f3").unlink()
    with pytest.raises(InputError, match=r"z\.jsonl is a link to a file that does not exist"):
        texts("corpus")
