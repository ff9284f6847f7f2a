from dataclasses import replace

import numpy as np

from quadroute.placement.files.records import make_source
from quadroute.placement.trial.steps import hold_out


def marked(rows):
    """Row i has tokens for expert i alone, so a step shows which rows it came from."""
    return 10 * np.eye(12, dtype=int)[rows, None]


def rows_in(loads):
    return np.flatnonzero(loads.any(axis=(0, 1))).tolist()


def divide(*sources, batch_tokens=40):
    return hold_out(sources, batch_tokens=batch_tokens, seed=0)


def test_the_end_of_each_recording_is_held_out():
    steps = divide(make_source("a", marked(range(8))), make_source("b", marked([8, 9])))
    assert (rows_in(steps.fitted), rows_in(steps.unseen)) == ([0, 1, 2, 3, 4, 5, 8], [6, 7, 9])
    assert (steps.kind, steps.rows, steps.unseen_rows, len(steps.whole)) == ("step", 10, 3, 10)


def test_every_fourth_sum_is_held_out_and_a_single_one_cannot_be():
    sums = [make_source(str(row), marked([row])[0]) for row in range(8)]
    steps = divide(*sums)
    assert (steps.kind, rows_in(steps.fitted), rows_in(steps.unseen)) == ("sum", [0, 1, 2, 4, 5, 6], [3, 7])
    assert divide(sums[0]).unseen is None


def test_no_window_is_in_both_a_fitted_and_an_unseen_batch():
    steps = divide(replace(make_source("text", marked(range(12))), kind="window", tokens=120))
    assert (rows_in(steps.fitted), rows_in(steps.unseen)) == (list(range(9)), [9, 10, 11])
    assert set(np.concatenate([steps.fitted, steps.unseen]).sum(axis=(1, 2))) == {40}


def test_a_sum_beside_steps_does_not_drown_them():
    steps = divide(make_source("steps", marked(range(4))), make_source("sum", 10**6 * marked([5])[0]))
    assert np.allclose(steps.whole.sum(axis=(1, 2)), 10)
