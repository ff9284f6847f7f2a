"""Read files and folders as a stream of documents: UTF-8 plain text, or JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from quadroute.runtime.errors import InputError

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]

MAX_ROW_CHARACTERS = 1 << 26
PASSAGE_CHARACTERS = 1 << 13
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", ".py", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Document:
    """One row of JSON Lines, or one passage of a plain file; a file's passages join up to the whole file.

    A chat row also keeps its `messages`, each a `role` and a `content`, for a model's own chat template.
    """

    text: str
    messages: list[dict[str, str]] | None = None


def find_files(paths: Paths | None) -> list[Path]:
    """The files named, and the text files under the folders named, in a fixed order. Only None gives none."""
    if paths is None:
        return []
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        files += _text_files_under(path) if path.is_dir() else [path]
    if not files:
        raise InputError("the list of text files is empty")
    return files


def read_documents(paths: Paths) -> Iterator[Document]:
    """Yield the documents of files and folders, holding one in memory at a time."""
    files = find_files(paths)
    found = False
    for path in files:
        # Bytes that are not UTF-8 become surrogates here, so that their line can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for document in (_rows if path.suffix.lower() in ROW_SUFFIXES else _passages)(file, path):
                found = found or not document.text.isspace()
                yield document
    if not found:
        raise InputError(f"{', '.join(map(str, files[:3]))}: there is no text to read")


def _text_files_under(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in FOLDER_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"{folder} holds no {', '.join(FOLDER_SUFFIXES)} file; name other files one by one")
    return files


def _passages(file: TextIO, path: Path) -> Iterator[Document]:
    line = 1
    while text := file.read(PASSAGE_CHARACTERS):
        rest_of_line = file.readline(PASSAGE_CHARACTERS)
        text += rest_of_line
        if len(rest_of_line) < PASSAGE_CHARACTERS and not text.endswith("\n"):
            text += "\n"
        _check_encoding(text, path, line)
        line += text.count("\n")
        yield Document(text)


def _rows(file: TextIO, path: Path) -> Iterator[Document]:
    for line, row in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(row) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {line}: the row is longer than {MAX_ROW_CHARACTERS:,} characters")
        _check_encoding(row, path, line)
        if row.isspace():
            continue
        try:
            yield _document(json.loads(row))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not JSON Lines; give one JSON object a line") from error
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from error


def _check_encoding(text: str, path: Path, first_line: int) -> None:
    try:
        text.encode()
        # UTF-16 without a byte-order mark is valid UTF-8, but for its zero bytes.
        fault = text.find("\0")
    except UnicodeEncodeError as error:
        fault = error.start
    if fault >= 0:
        line = first_line + text.count("\n", 0, fault)
        cause = "not UTF-8 text (it has a zero byte)" if text[fault] == "\0" else "not UTF-8 text"
        raise InputError(f"{path}, line {line}: {cause}; save the file as UTF-8")


def _document(row: Any) -> Document:
    fields = row if isinstance(row, dict) else {}
    text: object
    if isinstance(fields.get("messages"), list):
        messages = [_message(message) for message in fields["messages"]]
        text = "".join(f"{turn['role']}: {turn['content']}\n" for turn in messages if turn["content"].strip())
    else:
        messages, text = None, fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise ValueError('the row has no text; give it a "text" string or a "messages" list')
    # JSON can spell half of a surrogate pair, which no tokenizer takes: this raises on it.
    text.encode()
    return Document(text if text.endswith("\n") else text + "\n", messages)


def _message(message: Any) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str() | None as content}:
            return {"role": role.lower(), "content": content or ""}
        case {"role": str(role), "content": list(parts)} if all(isinstance(part, dict) for part in parts):
            return _message({"role": role, "content": "".join(str(part.get("text", "")) for part in parts)})
    raise ValueError('each message needs a "role" and a "content" of text')
