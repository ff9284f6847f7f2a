"""Draw windows of tokens from documents, through a model's own tokenizer and chat template."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from quadroute.runtime.errors import InputError
from quadroute.text.documents import Document

WINDOW = 512
SUPPLEMENT = -1  # the source of a window that comes from no document
WINDOWS_PER_CONVERSATION = 4
# More than a token of any usual text holds, so a passage of this many characters a token fills its window.
_CHARACTERS_PER_TOKEN = 8
_MARK = "\ue000"


@dataclass(frozen=True)
class Window:
    """One sequence. `scored` marks the tokens whose prediction counts; `source` numbers its document."""

    ids: list[int]
    scored: list[bool]
    source: int


def window_length(config: Any, tokens: int) -> int:
    """The usual window, or less for a model with a short context or a budget of few tokens."""
    return min(WINDOW, getattr(config, "max_position_embeddings", WINDOW), max(tokens // 8, 16))


def draw(
    documents: Iterable[Document], tokenizer: Any, config: Any, *, budgets: Sequence[int], seed: int
) -> list[list[Window]]:
    """One set of windows for each budget of tokens. No passage or conversation feeds two sets.

    Text that cannot fill the budgets is shared out in their proportions.
    """
    length = window_length(config, max(budgets))
    longest = min(length * WINDOWS_PER_CONVERSATION, getattr(config, "max_position_embeddings", length))
    # Twice what is needed, because some conversations have no answer within their first `longest` tokens.
    passages = _reservoir(_passages(documents, length), 2 * sum(budgets), length, seed)
    shares: list[list[list[Window]]] = [[] for _ in budgets]
    filled = [0.0] * len(budgets)
    for source, passage in enumerate(passages):
        if passage.messages is None:
            windows = _plain_windows(passage.text, tokenizer, length, source)
        else:
            windows = [_conversation(passage.messages, tokenizer, longest, source)]
        if windows := [window for window in windows if any(window.scored)]:
            emptiest = filled.index(min(filled))
            shares[emptiest].append(windows)
            filled[emptiest] += len(windows[0].ids) / budgets[emptiest]
    return [_take(share, budget) for share, budget in zip(shares, budgets, strict=True)]


def _passages(documents: Iterable[Document], length: int) -> Iterator[Document]:
    for document in documents:
        if document.messages is not None:
            yield document
            continue
        size = len(document.text)
        count = max(1, size // (length * _CHARACTERS_PER_TOKEN))
        for part in range(count):
            yield Document(document.text[part * size // count : (part + 1) * size // count])


def _reservoir(passages: Iterable[Document], tokens: int, length: int, seed: int) -> list[Document]:
    """A uniform sample, in random order, that is just large enough; only it is held or tokenised."""
    keys = random.Random(seed)
    heap: list[tuple[float, int, int, Document]] = []
    held = 0
    for order, passage in enumerate(passages):
        worth = min(length, len(passage.text) // _CHARACTERS_PER_TOKEN + 1)
        heapq.heappush(heap, (keys.random(), order, worth, passage))
        held += worth
        while held - heap[0][2] >= tokens:
            held -= heapq.heappop(heap)[2]
    return [passage for *_, passage in sorted(heap, reverse=True)]


def _take(sources: list[list[Window]], budget: int) -> list[Window]:
    """Every source's first window comes before any second one, which spreads the budget widely."""
    ranked = sorted((depth, w.source, w) for windows in sources for depth, w in enumerate(windows))
    taken = []
    for *_, window in ranked:
        if budget <= 0:
            break
        taken.append(window)
        budget -= len(window.ids)
    return taken


def opening(tokenizer: Any) -> list[int]:
    """The start token, if this tokenizer puts one before a text."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def _plain_windows(text: str, tokenizer: Any, length: int, source: int) -> list[Window]:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    first = opening(tokenizer)
    step = length - len(first)
    runs = [first + ids[start : start + step] for start in range(0, len(ids), step)]
    return [Window(run, [False] + [True] * (len(run) - 1), source) for run in runs]


def _conversation(messages: list[dict[str, str]], tokenizer: Any, longest: int, source: int) -> Window:
    """Score what the assistant says, and the token that ends each of its turns."""
    text = render(messages, tokenizer)
    visible = text[: longest * _CHARACTERS_PER_TOKEN * 2]
    encoded = tokenizer(visible, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = encoded["offset_mapping"][:longest]
    scored = [False] * len(offsets)
    for start, stop in _assistant_spans(messages, text, tokenizer):
        if start >= len(visible):
            break
        for position, (first, last) in enumerate(offsets):
            scored[position] |= position > 0 and last > start and first <= stop
    return Window(encoded["input_ids"][:longest], scored, source)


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
