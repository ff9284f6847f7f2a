import tracemalloc

import numpy as np

from quadroute.text import sample
from quadroute.text.documents import Document
from quadroute.text.sample import hold_out_end, sample_documents


def numbered(count, size=100):
    return (Document(f"{index:<{size}}") for index in range(count))


def joined(documents):
    return "".join(document.text for document in documents)


def test_a_text_that_fits_is_kept_whole():
    assert sample_documents(numbered(50), 5000) == list(numbered(50))


def test_a_sample_is_evenly_spread_and_bounded():
    kept = [int(document.text) for document in sample_documents(numbered(10_000), 5000)]
    assert 50 <= len(kept) <= 100
    assert len(set(np.diff(kept))) == 1
    assert kept[-1] > 9800


def test_the_held_out_end_and_the_rest_make_up_the_text():
    train, valid = hold_out_end(numbered(200), 10**6)
    assert joined(train) + joined(valid) == joined(numbered(200))
    assert len(joined(valid)) == 1000


def test_a_large_text_takes_bounded_memory():
    tracemalloc.start()
    train, valid = hold_out_end(numbered(25_000, size=8000), 10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    assert len(joined(valid)) == sample.HELD_OUT_CHARACTERS
    assert joined(valid).split()[-1] == "24999"
    assert not set(joined(train).split()) & set(joined(valid).split()[1:])
