"""Train a byte-level BPE tokenizer, and encode documents with it."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from quadroute.text.documents import Document
from quadroute.text.formats import PASSAGE_CHARACTERS
from quadroute.text.sample import sample_documents

_TRAINING_CHARACTERS = 1 << 21
_PIECES_PER_CALL = 128


def train_tokenizer(documents: Sequence[Document], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens. Every byte is one of them, so any text can be encoded."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    sample = sample_documents(map(Document, _pieces(documents)), _TRAINING_CHARACTERS)
    tokenizer.train_from_iterator((piece.text for piece in sample), trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, documents: Sequence[Document]) -> Tensor:
    """The documents' token ids, end to end, as int32."""
    pieces = _pieces(documents)
    ids = [np.empty(0, np.int32)]
    while batch := list(islice(pieces, _PIECES_PER_CALL)):
        ids += [np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch_fast(batch)]
    return torch.from_numpy(np.concatenate(ids))


def _pieces(documents: Sequence[Document]) -> Iterator[str]:
    """Cut long documents up: the tokenizer takes about 100 bytes a character, and one thread a piece."""
    size = 2 * PASSAGE_CHARACTERS
    for document in documents:
        for start in range(0, len(document.text), size):
            yield document.text[start : start + size]
