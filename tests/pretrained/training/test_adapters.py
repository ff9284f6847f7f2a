import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close

import quadroute as qr
from quadroute.pretrained import load_swapped, swap_routers
from tests.pretrained.tiny import tiny_model
from tests.pretrained.training.swapped import batch, swapped

pytestmark = pytest.mark.filterwarnings("ignore:.*spare seats")


def lora(**options):
    return LoraConfig(r=2, task_type="CAUSAL_LM", **{"target_modules": ["o_proj"]} | options)


def train(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.3)
    qr.attach(model, optimizer)
    for step in range(3):
        model.train()(**batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def logits(model):
    return model.eval()(**batch(9)).logits


@pytest.mark.parametrize(
    ("family", "router", "options"),
    [
        ("mixtral", "latin", {}),
        ("mixtral", "latin", {"modules_to_save": ["gate"]}),
        ("mixtral", "latin", {"target_modules": "all-linear"}),
        ("granitemoe", "latin", {}),
        ("granitemoe", "latin", {"modules_to_save": ["router"]}),
        ("gpt_oss", "loss-free", {"modules_to_save": ["lm_head"]}),
        ("deepseek_v3", "quantile", {"modules_to_save": ["mlp"]}),
    ],
)
def test_an_adapter_holds_the_trained_routers_and_their_balance(family, router, options, tmp_path):
    model = swapped(family, router)
    model.save_pretrained(tmp_path / "base")
    before = logits(model)
    model = get_peft_model(model, lora(**options))
    assert_close(logits(model), before)
    train(model)
    after = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    with model.disable_adapter():
        assert_close(logits(model), before)
    loaded = PeftModel.from_pretrained(load_swapped(tmp_path / "base"), tmp_path / "adapter")
    assert_close(logits(loaded), after)

    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged, base = load_swapped(tmp_path / "merged"), load_swapped(tmp_path / "base")
    assert_close(logits(merged), after, rtol=0, atol=1e-4)
    for new, old in zip(merged.modules(), base.modules(), strict=True):
        if isinstance(new, qr.Router):
            assert not new.weight.equal(old.weight) and not new.bias.equal(old.bias)


def test_training_goes_on_from_a_saved_adapter(tmp_path):
    model = get_peft_model(swapped(), lora())
    train(model)
    model.save_pretrained(tmp_path)
    resumed = PeftModel.from_pretrained(swapped(), tmp_path, is_trainable=True)
    for each in (model, resumed):
        train(each)
    assert_close(logits(resumed), logits(model))


def test_transformers_own_adapter_calls_keep_the_routers(tmp_path):
    model, loaded = swapped(), swapped()
    model.add_adapter(lora())
    train(model)
    model.save_pretrained(tmp_path)
    loaded.load_adapter(str(tmp_path))
    assert_close(logits(loaded), logits(model))


def test_routers_are_swapped_before_the_adapter_is_added():
    with pytest.raises(ValueError, match="swap its routers first"):
        swap_routers(get_peft_model(tiny_model("mixtral"), lora()))
