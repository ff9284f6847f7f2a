"""The expected contents follow the loaders of SGLang 1.0.1, vLLM 0.36, vllm-ascend 0.35 and TensorRT-LLM."""

import json
import shlex

import numpy as np
import pytest
import yaml

from quadroute.placement.files import ENGINES, read_plan, write_plan
from quadroute.runtime.errors import InputError

EXPERTS = np.array([[[3, 1, 2], [2, 3, 0]], [[0, 1, 2], [1, 0, 3]]])
FIRST, SECOND = EXPERTS.reshape(2, -1).tolist()


@pytest.fixture
def write(tmp_path):
    def write(engine, experts=EXPERTS, **options):
        path = tmp_path / f"my {ENGINES[engine].FILE_NAME}"
        return path, write_plan(path, experts, engine=engine, layers=[1, 3], depth=5, **options)

    return write


@pytest.mark.parametrize("engine", ENGINES)
def test_every_format_is_read_back(write, engine):
    plan = read_plan(write(engine)[0])
    assert (plan.engine, plan.num_experts, plan.redundant) == (engine, 4, 2)
    assert plan.rows_for([1, 3], 5).tolist() == [FIRST, SECOND]


def test_our_format_has_a_version_and_keeps_the_split(write):
    path, _ = write("quadroute", rule="exact")
    expected = {"split": "exact", "model_layers": 5, "layers": [1, 3], "experts": EXPERTS.tolist()}
    assert json.loads(path.read_text()) == {"quadroute_plan": 1, **expected}
    assert read_plan(path).rule == "exact"


def test_sglang_gets_one_key_and_a_row_for_every_layer(write):
    path, launch = write("sglang")
    dense = [0, 1, 2, 3, 0, 1]
    assert json.loads(path.read_text()) == {"physical_to_logical_map": [dense, FIRST, dense, SECOND, dense]}
    words = shlex.split(launch.flags)
    assert dict(zip(words[::2], words[1::2], strict=True)) == {
        "--ep-size": "2",
        "--init-expert-location": str(path),
        "--ep-num-redundant-experts": "2",
        "--ep-dispatch-algorithm": "dynamic",
    }


def test_tensorrt_gets_static_assignments_by_layer_number(write):
    path, launch = write("tensorrt-llm")
    assignments = {"initial_global_assignments": {1: FIRST, 3: SECOND}}
    assert yaml.safe_load(path.read_text()) == {"num_slots": 6, "layer_updates_per_iter": 0, **assignments}
    assert yaml.safe_load(launch.notes[0].partition("set ")[2]) == {
        "moe_config": {"load_balancer": str(path)}
    }


def test_vllm_gets_arrays_and_keeps_the_plan(write):
    path, launch = write("vllm")
    with np.load(path) as arrays:
        content = {key: array.tolist() for key, array in arrays.items()}
    assert content == {"phys2log": [FIRST, SECOND], "layer_ids": [1, 3], "world_size": 2}
    assert json.loads(shlex.split(launch.flags)[-1]) == {"initial_placement": str(path), "rebalance": False}


def test_vllm_ascend_gets_exactly_its_keys_and_the_moe_layers(write):
    path, launch = write("vllm-ascend")
    target = {
        "num_logical_experts": 4,
        "num_redundant_experts": 2,
        "physical_to_logical_map": [FIRST, SECOND],
    }
    assert json.loads(path.read_text()) == {"version": 1, "ep_size": 2, "target": target}
    *_, copies, _, static = shlex.split(launch.flags)
    assert json.loads(copies) == {"num_redundant_experts": 2}
    assert json.loads(static) == {"eplb_config": {"mode": "static", "expert_placement_path": str(path)}}


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("vllm-ascend", {"experts": [[[0, 0, 1], [2, 3, 1]]] * 2}, "two copies of an expert on one rank"),
        ("sglang", {"rule": "exact"}, "plan it with the even split"),
        ("sglang", {"experts": [[[0, 3, 1], [0, 3, 1]]] * 2}, "expert 2 no slot"),
        ("vllm", {"experts": EXPERTS[:1]}, "needs 1 different layer numbers"),
    ],
)
def test_a_plan_that_the_engine_could_not_use_is_not_written(write, tmp_path, engine, options, message):
    with pytest.raises(InputError, match=message):
        write(engine, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"logical_count": [[1, 2]]}, "is not a plan"),
        ({"quadroute_plan": 2}, "version 2"),
        ({"quadroute_plan": 1}, "lacks 'layers'"),
        ({"physical_to_logical_map": [[0, -1]]}, "holds -1"),
        ({"physical_to_logical_map": [0, 1]}, r"not \(layers, slots\)"),
        ({"physical_to_logical_map": [[0, 10**9]]}, "too few slots"),
        ({"initial_global_assignments": None}, "not laid out as a tensorrt-llm plan"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "plan.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_plan(path)


@pytest.mark.parametrize(
    ("engine", "layers", "depth", "message"),
    [
        ("sglang", [0, 1], 2, "a model of 5 layers, but the loads have 2"),
        ("vllm", [1, 2, 3], None, "lacks layers 2"),
        ("vllm-ascend", [1, 2, 3], None, "2 MoE layers, but the loads 3"),
    ],
)
def test_a_plan_is_never_matched_to_other_layers(write, engine, layers, depth, message):
    with pytest.raises(InputError, match=message):
        read_plan(write(engine)[0]).rows_for(layers, depth)
