import pytest

from quadroute import InputError
from quadroute.text import formats
from quadroute.text.documents import Document, read_documents

PLAIN = "café au lait\n\nsecond line\n" * 1000
ROWS = '{"text": "one"}\n{"text": "two é"}\n'
SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": lambda text: text[:-1],
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_documents(tmp_path / name))

    return read


def test_passages_join_up_to_the_file(read):
    passages = read("a.txt", PLAIN)
    assert len(passages) > 1
    assert "".join(passage.text for passage in passages) == PLAIN


def test_a_file_of_one_long_line_is_read_in_bounded_pieces(read):
    passages = read("a.txt", "word " * 20_000)
    assert max(len(passage.text) for passage in passages) <= 2 * formats.PASSAGE_CHARACTERS
    assert "".join(passage.text for passage in passages) == "word " * 20_000 + "\n"


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(("name", "text"), [("é a.TXT", PLAIN), ("é a.JSONL", ROWS)], ids=["plain", "rows"])
def test_files_as_people_save_them_read_as_clean_ones(read, name, text, saved_as):
    assert read(name, SAVED_AS[saved_as](text)) == read(f"clean{name[-6:].lower()}", text)


def test_blank_lines_between_rows_are_skipped(read):
    assert read("a.jsonl", "\n" + ROWS.replace("\n", "\n \n")) == [Document("one\n"), Document("two é\n")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", ("plain\n" * 5000 + "café\n").encode("latin-1"), r"a\.txt, line 5001: not UTF-8"),
        ("a.txt", "text\n".encode("utf-16"), "line 1: not UTF-8"),
        ("a.txt", "text\n".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", ROWS.encode("latin-1"), "line 2: not UTF-8"),
        (
            "a.jsonl",
            ROWS + '{"body": "x"}',
            r"a\.jsonl, line 3: a row of unknown shape, with the keys 'body'",
        ),
        ("a.jsonl", '{"text": " "}', "no text to read"),
        ("a.jsonl", '{"messages": []}', "no text to read"),
        ("a.jsonl", '{"messages": [{"from": "x"}]}', "line 1: each turn needs"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*surrogates"),
        ("a.jsonl", ROWS + '{"text": ', "line 3: not JSON"),
        ("a.json", '[\n{"text": "x"}\n', "line 3: not JSON"),
        ("a.txt", "", "no text"),
        ("a.txt", " \n\n", "no text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_is_named_with_line_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 17)
    with pytest.raises(InputError, match="line 2: the row is longer than 17"):
        read("a.jsonl", ROWS)


def test_a_folder_gives_its_visible_text_files_in_order(tmp_path):
    for name in ("b.MD", "a/z.txt", ".git/x.txt", "c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [document.text for document in read_documents(tmp_path)] == ["a/z.txt\n", "b.MD\n"]


def test_missing_files_and_empty_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        next(read_documents(tmp_path / "absent.txt"))
    with pytest.raises(InputError, match="holds no"):
        next(read_documents(tmp_path))
