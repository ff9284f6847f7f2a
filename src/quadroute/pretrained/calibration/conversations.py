"""Put a conversation through a model's chat template, and find what the assistant says in it."""

from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateError

from quadroute.runtime.errors import InputError

# Far more than tokens average, so a longer text can be cut before it is tokenised.
_MOST_CHARACTERS_PER_TOKEN = 16
_MARK = "\ue000"


def encode_conversation(
    messages: list[dict[str, str]], tokenizer: Any, longest: int
) -> tuple[list[int], list[bool]]:
    """Up to `longest` token ids, and which of them the assistant says or ends a turn with."""
    text = render(messages, tokenizer)
    visible = text[: longest * _MOST_CHARACTERS_PER_TOKEN]
    encoded = tokenizer(visible, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = encoded["offset_mapping"][:longest]
    scored = [False] * len(offsets)
    for start, stop in _assistant_spans(messages, text, tokenizer):
        if start >= len(visible):
            break
        for position, (first, last) in enumerate(offsets):
            scored[position] |= position > 0 and last > start and first <= stop
    return encoded["input_ids"][:longest], scored


def _assistant_spans(messages: list[dict[str, str]], text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Few templates mark the assistant's turns, so see what changes when a turn's content does."""
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        marked = render([*messages[:turn], {**message, "content": _MARK}, *messages[turn + 1 :]], tokenizer)
        start = _first_difference(text, marked)
        yield start, len(text) - _first_difference(text[start:][::-1], marked[start:][::-1])


def _first_difference(first: str, second: str) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


def render(messages: list[dict[str, str]], tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError('the text has "messages" rows, and the model has no chat template; use "text" rows')
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        start = messages[0]["content"][:40]
        raise InputError(
            f"the chat template refuses the conversation that opens {start!r}: {error}"
        ) from error
