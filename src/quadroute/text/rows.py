"""Tell what a data set's row holds, whichever file it came from: a text, or a conversation."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy

Turn = dict[str, Any]

# In each tuple, the first key that a row fills is the one that is read.
_TURN_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "completion", "response", "solution", "answer", "chosen")
_KNOWN = {"text", *_TURN_LISTS, *_QUESTIONS, *_CONTEXTS, *_ANSWERS, "system", "system_prompt", "history"}

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MOST_KEYS_SHOWN = 20


@dataclass(frozen=True)
class Conversation:
    """Turns with every key that they came with, and the row's other keys, such as `tools`."""

    messages: list[Turn]
    variables: dict[str, Any]

    def transcript(self) -> str:
        """The conversation for a model that has no chat template: "role: what is said", a turn a line."""
        lines = [("tools", _written(self.variables.get("tools")))]
        for turn in self.messages:
            said = [*map(turn.get, _REASONING), content_text(turn.get("content")), turn.get("tool_calls")]
            lines += [(turn["role"], _written(part)) for part in said if part]
        return "".join(f"{role}: {words}\n" for role, words in lines if words.strip())


def content_text(content: Any) -> str:
    """A turn's content as one string. Parts that hold no words, such as pictures, give none."""
    if isinstance(content, list):
        return "".join(_written(part.get("text") or part.get("thinking")) for part in content)
    return _written(content)


def read_row(row: Any, column: str | None = None) -> str | Conversation:
    """A blank row gives "". A row of no known shape raises ValueError, which names its keys."""
    if isinstance(row, str):
        return row
    if _is_blank(row):
        return ""
    if isinstance(row, list):
        return Conversation(_turns(row), {})
    if not isinstance(row, Mapping):
        raise ValueError(f"a row must be a string, an object or a list of turns, not {type(row).__name__}")
    if column is None and isinstance(text := row.get("text"), str) and text and "messages" not in row:
        return text  # by far the most rows
    if any(isinstance(value, tuple | numpy.ndarray) for value in row.values()):
        row = _from_arrays(row)
    fields = {_name(key): value for key, value in row.items()}
    if column is not None:
        return _named(row, fields, column)
    filled = {name for name, value in fields.items() if not _is_blank(value)}
    if "text" in filled and not ("messages" in filled and isinstance(fields["messages"], list)):
        return _string(fields["text"], "text")
    if turns := _first(_TURN_LISTS, filled):
        return _conversation(_turns(_decoded(fields[turns], turns)), row, fields)
    if _is_exchange(set(fields)):
        return _conversation(_exchange(fields, filled), row, fields)
    if not filled or fields.keys() & {"text", *_TURN_LISTS}:
        return ""
    raise ValueError(
        f"a row of unknown shape, with the keys {_listed(row)}; name the one that holds the text with "
        "--column, or give text, messages, conversations, instruction and output, prompt and completion, "
        "or question and answer"
    )


def _named(row: Mapping[str, Any], fields: dict[str, Any], column: str) -> str | Conversation:
    """One column of text or of turns, or two with a comma between: a question and its answer."""
    names = [_name(column)] if _name(column) in fields else list(map(_name, column.split(",", 1)))
    if not fields.keys() >= set(names):
        raise ValueError(f"the row has no column {column!r}; its keys are {_listed(row)}")
    others = {key: value for key, value in row.items() if _name(key) not in names}
    if len(names) == 2:
        question, answer = (fields[name] for name in names)
        return _conversation(_said("user", question) + _said("assistant", answer), others, fields)
    # Two keys may differ in case alone.
    value = row.get(column, fields[names[0]])
    if _is_blank(value):
        return ""
    if isinstance(value, list) or names[0] in _TURN_LISTS:
        return _conversation(_turns(_decoded(value, column)), others, fields)
    return _string(value, column)


def _is_exchange(names: set[str]) -> bool:
    """A question with no answer counts only if no other key could be holding the answer."""
    answered = not names.isdisjoint(_ANSWERS)
    if names.isdisjoint(_QUESTIONS):
        return "chosen" in names
    return answered or names <= _KNOWN | {"id", "tools", ""}


def _exchange(fields: dict[str, Any], filled: set[str]) -> list[Turn]:
    """Alpaca, prompt and completion, or question and answer. Either half may itself be a list of turns."""
    asked = _first(_QUESTIONS, filled)
    question, answer = fields.get(asked or "?"), fields.get(_first(_ANSWERS, filled) or "?")
    if context := _first(_CONTEXTS, filled - {asked}):
        question = f"{_written(question)}\n\n{_written(fields[context])}"
    asking, answering = _said("user", question), _said("assistant", answer)
    # Preference data often repeats the prompt at the start of the chosen conversation.
    if answering and answering[0]["role"] in ("system", "user"):
        asking = []
    earlier = []
    for pair in _decoded(fields["history"], "history") if "history" in filled else []:
        is_pair = isinstance(pair, list) and len(pair) == 2
        earlier += _said("user", pair[0]) + _said("assistant", pair[1]) if is_pair else [_turn(pair)]
    return earlier + asking + answering


def _said(role: str, value: Any) -> list[Turn]:
    if _is_blank(value):
        return []
    if isinstance(value, list):
        return _turns(value)
    return [{"role": role, "content": _written(value)}]


def _conversation(turns: list[Turn], row: Mapping[str, Any], fields: dict[str, Any]) -> str | Conversation:
    if not turns:
        return ""
    if turns[0]["role"] != "system":
        turns = _said("system", fields.get("system") or fields.get("system_prompt")) + turns
    variables = {str(k): v for k, v in row.items() if _name(k) not in _KNOWN and not _is_blank(v)}
    # Tables hold these as JSON in a string.
    if tools := _decoded(variables.pop("tools", None), "tools"):
        variables["tools"] = tools
    more = _decoded(variables.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(more, dict):
        raise ValueError('"chat_template_kwargs" must be an object')
    return Conversation(turns, variables | more)


def _turns(turns: Any) -> list[Turn]:
    if not isinstance(turns, list):
        raise ValueError(f"a conversation must be a list of turns, not {type(turns).__name__}")
    return list(map(_turn, turns))


def _turn(given: Any) -> Turn:
    """Give ShareGPT's `from` and `value` the usual names, and change nothing else."""
    turn = dict(given) if isinstance(given, Mapping) else {}
    if "role" not in turn and "from" in turn:
        turn["role"] = turn.pop("from")
    if "content" not in turn and "value" in turn:
        turn["content"] = turn.pop("value")
    if isinstance(role := turn.get("role"), str):
        turn["role"] = _ROLES.get(_name(role), _name(role))
    content: Any = turn.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    # A tool may return any JSON. What is not an object or a list of typed parts becomes a string.
    if turn.get("role") == "tool" and content is not None:
        is_kept = isinstance(content, dict) or (is_parts and all("type" in part for part in content))
        return turn if is_kept else turn | {"content": _written(content)}
    has_content = isinstance(content, str) or is_parts
    # An assistant that only calls a tool, or only thinks, may leave its content out.
    says_nothing = content is None and ("content" in turn or turn.get("role") == "assistant")
    if not isinstance(role, str) or not (has_content or says_nothing):
        found = f"the keys {_listed(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(
            f'each turn needs a "role" and a "content" of text, or "from" and "value"; found {found}'
        )
    if turn["role"] == "function_call":
        called = _decoded(turn.pop("content"), "function_call")
        calls = called if isinstance(called, list) else [called]
        turn |= {"role": "assistant", "tool_calls": [{"type": "function", "function": c} for c in calls]}
    return turn


def _from_arrays(value: Any) -> Any:
    """pandas holds the lists of a Parquet file as arrays."""
    if isinstance(value, Mapping):
        return {key: _from_arrays(item) for key, item in value.items()}
    return list(map(_from_arrays, value)) if isinstance(value, list | tuple | numpy.ndarray) else value


@lru_cache(maxsize=1024)
def _name(key: Any) -> str:
    """A key or a role, however it was typed."""
    return unicodedata.normalize("NFKC", str(key)).strip().rstrip(".:").lower()


def _first(names: tuple[str, ...], filled: set[str]) -> str | None:
    return next((name for name in names if name in filled), None)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas marks a missing value with NaN, which alone differs from itself.
    return (
        value is None
        or (isinstance(value, list) and not value)
        or (isinstance(value, float) and value != value)
    )


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {type(value).__name__}')
    return value


def _written(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if _is_blank(value) else json.dumps(value, ensure_ascii=False, default=str)


def _decoded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f'"{name}" is a string that does not hold JSON: {error}') from error


def _listed(row: Mapping[str, Any]) -> str:
    keys = [repr(str(key)[:40]) for key in row]
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + (", ..." if len(keys) > _MOST_KEYS_SHOWN else "")
