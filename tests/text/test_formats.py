import bz2
import csv
import gzip
import io
import json
from types import SimpleNamespace

import datasets
import pandas
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from quadroute import InputError
from quadroute.text.documents import Document, read_documents

ROWS = [{"id": "1", "text": 'café, "au lait"; yes\n\tsecond line'}, {"id": "2", "text": " two"}]
WANTED = [Document(row["text"] + "\n") for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def as_csv(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows=ROWS):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def call_row(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "user", "content": name}, {"role": "assistant", "tool_calls": [call]}]}


FILES = {
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "indented.JSON": "\ufeff\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps([row["text"] for row in ROWS]),
    "two members.jsonl.gz": b"".join(gzip.compress(line.encode()) for line in LINES.splitlines(True)),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": as_csv(),
    "a.csv.GZ": gzip.compress(as_csv().encode()),
    "a.tsv": as_csv(delimiter="\t"),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(delimiter=";") + ";\r\n\r\n",
    "headings.csv": as_csv(quoting=csv.QUOTE_ALL).replace('"text"', '"Text "'),
    "pandas.csv": pandas.DataFrame(ROWS).to_csv(),
    "a.parquet": as_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_documents(tmp_path / name, column))

    return read


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(read, name):
    assert read(name, FILES[name]) == WANTED


@pytest.mark.parametrize(("name", "part"), [("a.csv", "text,id\none,1\n"), ("a.jsonl", '{"text": "one"}\n')])
def test_files_with_byte_order_marks_may_be_joined(read, name, part):
    assert read(name, 2 * part.encode("utf-8-sig")) == [Document("one\n")] * 2


def test_plain_text_may_be_compressed(read):
    assert read("a.txt.gz", gzip.compress(b"one\r\ntwo")) == [Document("one\ntwo\n")]


def test_a_lone_column_needs_no_quotes_around_its_commas(read):
    assert read("a.csv", 'text\none, "two"\n"a;b"\n') == [Document('one, "two"\n'), Document("a;b\n")]


def test_a_long_csv_field_is_read_and_the_processs_limit_stays(read):
    limit = csv.field_size_limit()
    assert read("a.csv", "body\n" + "x" * 2 * limit, "body") == [Document("x" * 2 * limit + "\n")]
    assert csv.field_size_limit() == limit


def test_tables_give_tool_calls_back_as_they_were_written(read, tmp_path):
    rows = [call_row("add", a=1), call_row("look", where="up")]
    wanted = list(read_documents(rows))
    assert [document.messages for document in wanted] == [row["messages"] for row in rows]
    assert read("a.parquet", as_parquet(rows)) == wanted
    frame = pandas.read_parquet(io.BytesIO(as_parquet(rows[:1])))
    assert next(read_documents(frame)).messages[1]["tool_calls"] == rows[0]["messages"][1]["tool_calls"]
    assert read("a.csv", as_csv([{"messages": json.dumps(row["messages"])} for row in rows])) == wanted
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "json.parquet")
    assert list(read_documents(tmp_path / "json.parquet")) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "title,body\na,b\n",
            r"a\.csv, line 2: a row of unknown shape, with the keys 'title', 'body'",
        ),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 fields under a header of 2"),
        ("a.csv", "id,text\n1\n", "line 2: 1 fields under a header of 2"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a quote is out of place"),
        ("a.csv", "text,text\na,b\n", "names a column twice"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.json", '[{"text": "café"}]'.encode("cp1252"), "line 1: not UTF-8"),
        ("a.json", json.dumps({"data": ROWS}, indent=1), "with the keys 'data'"),
        ("a.json", "[" * 100_000, "the JSON cannot be read"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cannot be read as gzip"),
        ("a.txt.gz", "plain text", "cannot be read as gzip"),
        ("a.parquet", as_parquet()[:-20], "cannot be read as Parquet"),
        ("a.parquet", as_parquet([{"body": "a"}]), "row 1: .* keys 'body'"),
        ("a.xlsx", b"PK", r"\.xlsx files are not read"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_faulty_file_is_refused_with_its_place_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_an_array_too_large_for_the_memory_is_refused(read, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(InputError, match="save it as JSON Lines"):
        read("a.json", json.dumps(ROWS, indent=2))
