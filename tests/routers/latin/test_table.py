import pytest
import torch

from quadroute.routers.integer_hash import scramble
from quadroute.routers.latin.table import CellTable
from quadroute.routers.state import from_digits


@pytest.mark.parametrize(("experts", "counted"), [(8, 0), (8, 30), (300, 400)])
def test_every_form_finds_the_row_that_the_layout_names(form, experts, counted):
    counts = 1 / torch.arange(1.0, counted + 1) if counted else None
    table = CellTable(experts, 3, top_k=2, token_counts=counts, row_load=0.2)
    starts, cells = from_digits(table.starts).tolist(), from_digits(table.cells).tolist()
    keys = torch.randint(-3, 450, (500,)), torch.randint(-5, 10**6, (500,)), 2 ** torch.randint(6, (500,))
    expected = []
    for token, position, spread in torch.stack(keys, 1).tolist():
        draw = scramble(scramble(token) + position)
        if 0 <= token < counted:
            rows = cells[starts[token] : starts[token + 1]]
            expected.append(rows[draw % len(rows)])
        else:
            rows = cells[starts[-1] :]
            expected.append(rows[(scramble(token) + draw % spread) % len(rows)])
    assert table.to(form)(*(key.to(form) for key in keys)).tolist() == expected
