"""What each rank runs on transformers' models. The reference is one process that is given all batches."""

import os
import weakref
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import quadroute as qr
from quadroute.layer.parallel import experts as split
from tests.layer.parallel.moe_cases import whole
from tests.pretrained.tiny import load, tiny_model

MAX_TOKENS, TOP_K = 24, 3
assert_near = partial(assert_close, rtol=1e-4, atol=2e-5)


def batch(rank, step=0):
    """Unequal among the ranks. Step 1 is so small that some ranks' experts idle."""
    shape = (2, 12 - rank) if step == 0 else (1, 2)
    ids = torch.randint(256 if step == 0 else 1, shape, generator=torch.Generator().manual_seed(rank))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def pair(family, copies=1, max_tokens=MAX_TOKENS, capacity_factor=None, **changes):
    """A model, its split twin with `copies` on each rank, and what `split_experts` returned."""
    reference = tiny_model(family, num_hidden_layers=2, **changes).train()
    model, redundant = deepcopy(reference), copies * dist.get_world_size()
    options = {"max_tokens": max_tokens, "redundant": redundant, "capacity_factor": capacity_factor}
    return reference, model, qr.split_experts(model, **options)


def assert_trains_alike(reference, model, wrapped=None):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (reference, model)]
    for step in range(2):
        expected = [reference(**batch(each, step)) for each in range(ranks)]
        (sum(output.loss for output in expected) / ranks).backward()
        output = (wrapped or model)(**batch(rank, step))
        output.loss.backward()
        assert_near(output.logits, expected[rank].logits)
        gradients = [
            {name: whole(parameter.grad) for name, parameter in each.named_parameters()}
            for each in (model, reference)
        ]
        assert_near(*gradients)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_infers_alike(reference, model)


@torch.no_grad()
def assert_infers_alike(reference, model, step=0):
    inputs = batch(dist.get_rank(), step)
    assert_near(model.eval()(**inputs).logits, reference.eval()(**inputs).logits)


@contextmanager
def rows_held():
    """Lists, for each arrival at this rank's experts, the rows that have arrived and are not yet freed."""
    arrivals, held, send = [], [], split.to_experts

    def noting(*arguments):
        rows = send(*arguments)
        arrivals.append((weakref.ref(rows.untyped_storage()), len(rows)))
        held.append(sum(count for storage, count in arrivals if storage() is not None))
        return rows

    with patch.object(split, "to_experts", noting):
        yield held


def stock_under_ddp(family, reentrant=None, **options):
    reference, model, experts = pair(family, **options)
    assert {parameter.to_local().shape[0] for parameter in experts} == {8 // dist.get_world_size()}
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(reference, model, DistributedDataParallel(model))


def stock_under_fsdp_saves_each_expert_once(family):
    reference, model, experts = pair(family, max_tokens=10, capacity_factor=1.1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, ignored_params=experts)
    assert_trains_alike(reference, model)
    dcp.save(model.state_dict(), checkpoint_id=f"{family}-shards")
    state = deepcopy(tiny_model(family, num_hidden_layers=2).state_dict())
    dcp.load(state, checkpoint_id=f"{family}-shards")
    assert_near(state, reference.state_dict())
    model.save_pretrained(family)
    assert_near(load(family).state_dict(), reference.state_dict())


def the_trainer_trains_and_saves():
    reference, model, _ = pair("granitemoe", max_tokens=10, capacity_factor=1.1)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    ids = torch.randint(256, (2 * ranks, 8), generator=torch.Generator().manual_seed(0))
    reference(ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    torch.optim.SGD(reference.parameters(), 0.5).step()
    settings = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "save_only_model": True}
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    with patch.dict(os.environ, {name: str(value) for name, value in launch.items()}):
        arguments = TrainingArguments(
            "trainer", ddp_backend="gloo", report_to=[], disable_tqdm=True, **settings
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert_near(load("trainer/checkpoint-1").state_dict(), reference.state_dict())


def lora_and_swapped_routers():
    swapped = qr.pretrained.swap_routers(tiny_model("mixtral", num_hidden_layers=1), "top-k")
    reference = get_peft_model(swapped, LoraConfig(r=2, target_modules=["v_proj"])).train()
    model = deepcopy(reference)
    qr.split_experts(model, max_tokens=10, redundant=4, capacity_factor=1.1)
    assert_trains_alike(reference, model, DistributedDataParallel(model))


def all_tokens_pick_the_same_experts(copies):
    """Their picks are all at home on rank 0, or on ranks 0 and 1."""
    reference, model, _ = pair("gpt_oss", copies, capacity_factor=1.1)
    for each in (reference, model):
        each.model.layers[0].mlp.router.bias.data[:TOP_K] += 20
    assert_trains_alike(reference, model, DistributedDataParallel(model))
    block = model.train().model.layers[0].mlp
    for tokens in (MAX_TOKENS, 3 * MAX_TOKENS):
        with rows_held() as held:
            block(torch.randn(1, tokens, 32, requires_grad=True))[0].sum().backward()
        assert max(held) <= 1.1 * MAX_TOKENS * TOP_K
        assert len(held) >= 4 or (copies and tokens == MAX_TOKENS)  # two rounds, and each of them again


def copies_even_out_the_ranks():
    ranks, busiest = dist.get_world_size(), []
    for copies in (0, TOP_K):
        block = pair("gpt_oss", copies)[1].model.layers[0].mlp
        block.router.bias.data[:TOP_K] += 20
        with rows_held() as held:
            block(torch.randn(1, MAX_TOKENS, 32))
        dist.all_reduce(rows := torch.tensor(held), dist.ReduceOp.MAX)
        busiest.append(rows.item())
    assert busiest == [ranks * MAX_TOKENS * min(TOP_K, 8 // ranks), MAX_TOKENS * TOP_K]


def inference_keeps_copies_until_they_are_stale_or_fit_badly():
    reference, model, _ = pair("granitemoe", copies=2)

    def fetches(step=0):
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            assert_infers_alike(reference, model, step)
        return any(call.args[0].ndim == 3 for call in exchange.call_args_list)

    assert [fetches(), fetches(1), fetches()] == [True, False, False]
    reference.model.layers[0].block_sparse_moe.experts.down_proj.data[:, 0, 0] += 1
    model.model.layers[0].block_sparse_moe.experts.down_proj.data.to_local()[:, 0, 0] += 1
    assert [fetches(), fetches()] == [True, False]
    with patch("quadroute.layer.parallel.copies._ROWS_A_COPY", 0):
        assert fetches(1)
    for each in (reference, model):
        each.double().set_experts_implementation("eager")
    assert [fetches(), fetches()] == [True, False]


def ranks_generate_their_own_prompts():
    reference, model, _ = pair("qwen3_moe", max_tokens=4, capacity_factor=1)
    prompt = batch(dist.get_rank())["input_ids"][:1]
    settings = {"max_new_tokens": 2 + dist.get_rank(), "attention_mask": torch.ones_like(prompt)}
    with torch.inference_mode():
        generated = model.eval().generate(prompt, **settings, synced_gpus=True)
    assert_close(generated, reference.eval().generate(prompt, **settings))


def bfloat16_and_autocast():
    reference, model, _ = pair("granitemoe", max_tokens=10, capacity_factor=1)
    blocks = [each.model.layers[0].block_sparse_moe for each in (model, reference)]
    x = torch.randn(1, 20, 32)
    with torch.autocast("cpu"):
        assert_close(*(block(x) for block in blocks), rtol=0.03, atol=0.03)
    outputs = [block.bfloat16()(x.bfloat16()) for block in blocks]
    assert_close(*outputs, rtol=0.03, atol=0.03)
    outputs[0].sum().backward()


def long_stock_batch_raises_everywhere():
    model, guilty = pair("granitemoe")[1], dist.get_rank() == 1
    with pytest.raises(ValueError if guilty else RuntimeError, match="max_tokens"):
        model(torch.ones(1, MAX_TOKENS + guilty, dtype=torch.int64))


IN_ROUNDS = {"max_tokens": 10, "capacity_factor": 1.1}
CASES = {
    **{
        f"stock_with_copies[{family}]": partial(stock_under_ddp, family)
        for family in ("granitemoe", "mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss")
    },
    "stock_without_copies": partial(stock_under_ddp, "granitemoe", copies=0),
    "stock_eager_in_rounds": partial(stock_under_ddp, "olmoe", experts_implementation="eager", **IN_ROUNDS),
    "stock_checkpointed": partial(stock_under_ddp, "granitemoe", reentrant=False),
    "stock_checkpointed_in_rounds": partial(stock_under_ddp, "granitemoe", reentrant=False, **IN_ROUNDS),
    "stock_reentrant_in_rounds": partial(stock_under_ddp, "granitemoe", reentrant=True, **IN_ROUNDS),
    **{
        f"{case.__name__}[{argument}]": partial(case, argument)
        for case, arguments in (
            (stock_under_fsdp_saves_each_expert_once, ("granitemoe", "mixtral")),
            (all_tokens_pick_the_same_experts, (0, 1)),
        )
        for argument in arguments
    },
    **{
        case.__name__: case
        for case in (
            lora_and_swapped_routers,
            copies_even_out_the_ranks,
            inference_keeps_copies_until_they_are_stale_or_fit_badly,
            ranks_generate_their_own_prompts,
            bfloat16_and_autocast,
            long_stock_batch_raises_everywhere,
            the_trainer_trains_and_saves,
        )
    },
}
