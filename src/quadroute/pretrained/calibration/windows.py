"""Draw windows of tokens from documents, through a model's own tokenizer and chat template."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from quadroute.pretrained.calibration.conversations import encode_conversation
from quadroute.pretrained.model.batches import Window
from quadroute.runtime.progress import announce
from quadroute.text.documents import Document

WINDOW = 512
WINDOWS_PER_CONVERSATION = 4
# More than a token of any usual text holds, so a passage of this many characters a token fills its window.
_CHARACTERS_PER_TOKEN = 8
# Conversations with short answers may cost this many tokens for each one of a judged budget, and no more.
_MOST_TOKENS_PER_SCORED = 4


def total_tokens(windows: Iterable[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def window_length(config: Any, tokens: int) -> int:
    """The usual window, or less for a model with a short context or a budget of few tokens."""
    return min(WINDOW, getattr(config, "max_position_embeddings", WINDOW), max(tokens // 8, 16))


def longest_conversation(config: Any, length: int) -> int:
    return min(length * WINDOWS_PER_CONVERSATION, getattr(config, "max_position_embeddings", length))


def draw(
    documents: Iterable[Document],
    tokenizer: Any,
    config: Any,
    *,
    budgets: Sequence[int] = (),
    judged: Sequence[int] = (),
    seed: int,
) -> list[list[Window]]:
    """One set of windows for each of `budgets`, then of `judged`. No passage or conversation feeds two sets.

    `budgets` count every token, and `judged` those that are scored. Text that cannot fill them all is shared
    out in their proportions. A conversation with no answer has nothing to score, so it feeds only `budgets`.
    """
    wanted = [*budgets, *judged]
    worths = [_length] * len(budgets) + [_evidence] * len(judged)
    length = window_length(config, max(wanted))
    # Twice what is needed, because some conversations have no answer before they are cut.
    passages = _reservoir(_passages(documents, length), 2 * sum(wanted), length, seed)
    sources = _encoded(passages, tokenizer, config, length)
    if budgets and not any(any(windows[0].scored) for windows in sources):
        # Questions alone can still calibrate a model, which is then judged on all of their tokens.
        sources = [[Window.scored_in_full(window.ids, window.source)] for [window] in sources]
    shares: list[list[list[Window]]] = [[] for _ in wanted]
    filled = [0.0] * len(wanted)
    for windows in sources:
        if takers := range(len(wanted) if any(windows[0].scored) else len(budgets)):
            emptiest = min(takers, key=filled.__getitem__)
            shares[emptiest].append(windows)
            filled[emptiest] += worths[emptiest](windows[0]) / wanted[emptiest]
    return list(map(_take, shares, wanted, worths))


def _encoded(passages: list[Document], tokenizer: Any, config: Any, length: int) -> list[list[Window]]:
    """The windows of each passage that has two tokens or more."""
    longest = longest_conversation(config, length)
    if not tokenizer.chat_template and any(passage.messages for passage in passages):
        announce('The model has no chat template, so conversations are read as plain "role: words" text')
    sources = []
    for source, passage in enumerate(passages):
        if passage.messages and tokenizer.chat_template:
            encoded = encode_conversation(passage.messages, passage.variables, tokenizer, longest)
            windows = [Window(*encoded, source)]
        else:
            windows = [Window.scored_in_full(ids, source) for ids in _runs(passage.text, tokenizer, length)]
        if windows := [window for window in windows if len(window.ids) > 1]:
            sources.append(windows)
    return sources


def _length(window: Window) -> int:
    return len(window.ids)


def _evidence(window: Window) -> int:
    """The scored tokens and the first, which makes plain text count in full."""
    return max(1 + sum(window.scored), len(window.ids) // _MOST_TOKENS_PER_SCORED)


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


def _take(sources: list[list[Window]], budget: int, worth: Callable[[Window], int]) -> list[Window]:
    """Every source's first window comes before any second one, which spreads the budget widely."""
    ranked = sorted((depth, w.source, w) for windows in sources for depth, w in enumerate(windows))
    taken = []
    for *_, window in ranked:
        if budget <= 0:
            break
        taken.append(window)
        budget -= worth(window)
    return taken


def opening(tokenizer: Any) -> list[int]:
    """The start token, if this tokenizer puts one before a text."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def _runs(text: str, tokenizer: Any, length: int) -> Iterator[list[int]]:
    """Each opens with the start token once, even in a text that a template has already put it in."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    first, start = opening(tokenizer), 0
    while start < len(ids):
        if [ids[start]] == first:
            start += 1
        stop = start + length - len(first)
        yield first + ids[start:stop]
        start = stop
