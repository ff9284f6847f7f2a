import math
import uuid

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.testing import assert_close
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from quadroute.pretrained import BalanceCallback
from tests.pretrained.tiny import tiny_tokenizer
from tests.pretrained.training.swapped import routers, swapped

pytestmark = pytest.mark.filterwarnings("ignore:.*spare seats")
IDS = torch.randint(40, (4, 16), generator=torch.Generator().manual_seed(0))
SETTINGS = {"max_steps": 1, "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
SETTINGS |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.1}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CI", "1")  # or TRL reports each trainer that is built
    # datasets 5.2 with dill 0.4.1 cannot fingerprint an Arrow table.
    monkeypatch.setattr(datasets.fingerprint.Hasher, "hash", classmethod(lambda *_: uuid.uuid4().hex[:16]))


def sft(model, folder, peft_config=None, **settings):
    rows = datasets.Dataset.from_dict({"input_ids": IDS.tolist()})
    return SFTTrainer(
        model,
        SFTConfig(folder, **SETTINGS | settings),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tiny_tokenizer(),
        callbacks=[BalanceCallback()],
        peft_config=peft_config,
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),
        ("deepseek_v3", {}),
        ("granitemoe", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
)
def test_sft_takes_the_step_of_the_models_own_loss(family, settings, tmp_path):
    model, expected = (swapped(family, "top-k", rate=1.0).train() for _ in range(2))
    loss = expected(IDS, labels=IDS).loss
    loss.backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    trainer = sft(model, tmp_path, **settings)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    assert_close(list(model.parameters()), list(expected.parameters()), rtol=0, atol=1e-4)
    assert math.isfinite(trainer.evaluate()["eval_loss"])


def test_sft_with_lora_saves_all_that_it_trained(tmp_path):
    adapter = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    trainer = sft(swapped(), tmp_path, adapter, max_steps=2)
    trainer.train()
    trainer.save_model(tmp_path)
    loaded = PeftModel.from_pretrained(swapped(), tmp_path)
    assert_close(loaded(IDS).logits, trainer.model.eval()(IDS).logits)
    assert all(router.bias.any() for router in routers(loaded.merge_and_unload()))


@pytest.mark.parametrize("settings", [{}, {"router_aux_loss_coef": 0.0}])
@pytest.mark.parametrize("with_lora", [False, True])
def test_dpo_starts_level_with_its_reference_and_learns(settings, with_lora, tmp_path):
    pairs = {"prompt": ["Pick one:"] * 4, "chosen": [" tea"] * 4, "rejected": [" mud"] * 4}
    trainer = DPOTrainer(
        swapped(router="top-k"),
        None if with_lora else swapped(router="top-k"),
        args=DPOConfig(tmp_path, **SETTINGS | settings | {"max_steps": 2, "logging_steps": 1}),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tiny_tokenizer(),
        callbacks=[BalanceCallback()],
        peft_config=LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM") if with_lora else None,
    )
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first.get("aux_loss", 0) > 0.02) == (not settings)
    assert first["loss"] == pytest.approx(math.log(2) + first.get("aux_loss", 0), abs=1e-4)
    assert second["rewards/margins"] > 0
