import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from quadroute.pretrained.training.padding import read_mask
from tests.pretrained.training.swapped import batch, routers, swapped

REAL = torch.tensor([[0] * 4 + [1] * 8, [1] * 7 + [0] * 5, [1] * 12], dtype=torch.bool)
ALLOWED = torch.ones(12, 12, dtype=torch.bool).tril() & REAL[:, None, None, :]


def added(allowed, blocked):
    return torch.zeros(allowed.shape).masked_fill(~allowed, blocked)


@pytest.mark.parametrize(
    "mask",
    [
        ALLOWED,
        ALLOWED.expand(-1, 4, -1, -1),
        added(ALLOWED, -1e4),
        added(ALLOWED, -torch.inf),
        added(ALLOWED & REAL[:, None, :, None], torch.finfo().min),
    ],
)
def test_padding_in_a_four_dimensional_mask_takes_no_seat_and_is_no_load(mask):
    results = []
    for each in (REAL, mask):
        model = swapped().train()
        logits = model(batch(0)["input_ids"], attention_mask=each).logits[REAL]
        logits.sum().backward()
        results.append((logits, [router.take_counts() for router in routers(model)]))
    assert_close(*results, rtol=0, atol=1e-4)


def test_other_forms_of_mask_are_read_alike():
    blocks = create_block_mask(
        lambda row, _, query, key: REAL[row, key] & (key <= query), 3, 1, 12, 12, "cpu"
    )
    expected = read_mask(REAL, REAL, 0)
    for mask in (blocks, {"sliding_attention": None, "full_attention": ALLOWED}, REAL[:, None, None]):
        assert_close(read_mask(mask, REAL, 0), expected)
    with pytest.raises(ValueError, match="2 or 4 dimensions"):
        read_mask(ALLOWED[:, 0], REAL, 0)


@pytest.mark.parametrize("spare_keys", [0, 5])
def test_a_mask_may_cover_a_cache(spare_keys):
    mask = torch.nn.functional.pad(ALLOWED[:, :, 9:], (0, spare_keys))
    assert_close(read_mask(mask, REAL[:, 9:], 9), read_mask(REAL, REAL[:, 9:], 9))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_static_cache_generates_what_a_dynamic_one_does(family):
    model, prompt = swapped(family), {name: batch(0)[name] for name in ("input_ids", "attention_mask")}
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    static = model.generate(**prompt, **settings, cache_implementation="static")
    assert_close(static.logits, model.generate(**prompt, **settings).logits, rtol=0, atol=1e-4)
