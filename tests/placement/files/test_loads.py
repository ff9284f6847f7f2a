"""Recordings are laid out here as each engine's recorder writes them."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from quadroute.placement.files import read_loads, read_plan, write_plan
from quadroute.runtime.errors import InputError

STEPS = np.random.default_rng(0).multinomial(400, np.arange(1, 7) / 21, size=(5, 3))
SUM = STEPS.sum(axis=0)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only(*paths, previous=None):
    [source] = read_loads(paths, previous).sources
    return source


def save_json(name, content):
    Path(name).write_text(json.dumps(content))


SAVERS = {
    "loads.npy": np.save,
    "loads.npz": lambda name, loads: np.savez(name, loads=loads, note="a run", top_k=2),
    "loads.json": lambda name, loads: save_json(name, loads.tolist()),
    "LOADS.JSON": lambda name, loads: Path(name).write_text(json.dumps(loads.tolist()), "utf-16"),
    "loads.pt": lambda name, loads: torch.save(torch.tensor(loads), name),
    "list.pt": lambda name, loads: torch.save(list(torch.tensor(loads).float()), name),
    "loads.safetensors": lambda name, loads: safetensors.numpy.save_file({"loads": loads}, name),
    "sglang.json": lambda name, loads: save_json(name, {"logical_count": loads.astype(float).tolist()}),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(("loads", "kind"), [(STEPS, "step"), (SUM, "sum")], ids=["steps", "sum"])
def test_an_array_is_read_from_any_container(name, loads, kind):
    SAVERS[name](name, loads)
    source = only(name)
    assert (source.kind, source.layers, source.depth) == (kind, [0, 1, 2], 3)
    assert source.loads.tolist() == loads.reshape(-1, 3, 6).tolist()


def test_counts_may_be_keyed_by_layer():
    save_json("loads.json", {"10": SUM[2].tolist(), "2": SUM[0].tolist(), "4": SUM[1].tolist()})
    source = only("loads.json")
    assert source.layers == [2, 4, 10] and source.loads.tolist() == [SUM.tolist()]


def test_sglangs_unused_steps_and_dense_layers_are_left_out():
    buffer = torch.zeros(9, 5, 6, dtype=torch.int32)
    buffer[:5, [1, 2, 3]] = torch.tensor(STEPS, dtype=torch.int32)
    torch.save({"rank": 0, "logical_count": buffer, "average_utilization_rate_over_window": None}, "r.pt")
    recording = read_loads(["r.pt"])
    assert (recording.layers, recording.depth, recording.experts) == ([1, 2, 3], 5, 6)
    assert recording.sources[0].loads.tolist() == STEPS.tolist()


def tensorrt_folder(counts, layers):
    folder = Path("statistic")
    folder.mkdir()
    save_json(folder / "meta_info.json", {"num_experts": counts.shape[2], "num_experts_per_token": 2})
    for rank, part in enumerate([counts // 3, counts - counts // 3]):
        # Iterations 98 to 102 are in another order as text.
        rows = {
            f"{98 + step}_{layers[row]}": part[step, row].copy() for step, row in np.ndindex(part.shape[:2])
        }
        safetensors.numpy.save_file(rows, folder / f"rank{rank}.safetensors")
    return folder


def test_tensorrts_ranks_are_added_up_however_they_are_named():
    folder = tensorrt_folder(STEPS, [3, 9, 10])
    for paths in ([folder], [folder / "meta_info.json"], sorted(folder.iterdir())):
        source = only(*paths)
        assert source.layers == [3, 9, 10] and source.loads.tolist() == STEPS.tolist()


def test_tensorrts_counts_of_slots_are_traced_to_experts():
    slots = np.array([5, 0, 1, 2, 3, 4, 5, 0])
    write_plan("plan.yaml", np.tile(slots.reshape(2, 4), (3, 1, 1)), engine="tensorrt-llm", layers=[3, 4, 5])
    counts = STEPS[..., slots]
    counts[..., [0, 1]] //= 2
    counts[..., [6, 7]] -= counts[..., [0, 1]]
    source = only(tensorrt_folder(counts, [3, 4, 5]), previous=read_plan("plan.yaml"))
    assert source.loads.tolist() == STEPS.tolist()


def test_vllms_ranks_are_added_up_and_its_draft_is_left_out():
    for rank in range(2):
        arrays = {"counts_prefill": STEPS[rank], "counts_decode": STEPS[2 + rank], "layer_ids": [1, 2, 3]}
        np.savez(f"expert_counts_dp{rank}.npz", **arrays, draft_counts_decode=np.ones((1, 4)))
    recording = read_loads(["."])
    assert recording.layers == [1, 2, 3]
    assert [each.loads[0].tolist() for each in recording.sources] == [
        STEPS[:2].sum(axis=0).tolist(),
        STEPS[2:4].sum(axis=0).tolist(),
    ]


@pytest.mark.parametrize("name", ["ids.npy", "wide.npy", "ids.json", "ids.npz", "responses.jsonl"])
def test_vllms_routed_experts_are_counted_and_never_taken_for_counts(name):
    ids = np.random.default_rng(0).random((600, 3, 16)).argsort()[..., :2].astype(np.uint8)
    ids[:, 0] = 0
    if name.endswith(".npy"):
        np.save(name, ids.astype(np.int64) if name == "wide.npy" else ids)
    elif name.endswith(".json"):
        save_json(name, ids.tolist())
    elif name.endswith(".npz"):
        np.savez(name, routed_experts=ids)
    else:
        lines = []
        for request in (ids[:256], ids[256:]):
            np.save(file := BytesIO(), request)
            choices = [{"routed_experts": b64encode(file.getvalue()).decode()}, {"routed_experts": None}]
            lines.append(json.dumps({"choices": choices}))
        Path(name).write_text("\n\n".join(lines))
    source = only(name)
    assert (source.kind, source.tokens, source.layers, source.depth) == ("window", 600, [1, 2], 3)
    assert source.loads.sum(axis=2).tolist() == [[512, 512], [512, 512], [176, 176]]
    assert source.loads[:, 1].sum(axis=0).tolist() == np.bincount(ids[:, 2].ravel()).tolist()


def test_counts_that_all_differ_are_not_taken_for_expert_ids():
    loads = np.random.default_rng(0).permuted(np.tile(np.arange(8) * 9, (400, 3, 1)), axis=2)
    np.save("loads.npy", loads.astype(np.uint8))
    assert only("loads.npy").loads.tolist() == loads.tolist()


def test_several_files_each_count_once_and_an_idle_one_is_left_out():
    np.save("a.npy", STEPS)
    np.savez("b.npz", day=SUM, night=SUM * 2, idle=SUM * 0)
    names = [source.name for source in read_loads(["a.npy", ".", Path("a.npy").absolute()]).sources]
    assert names == ["a.npy", "b.npz[day]", "b.npz[night]"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (SUM[:, :4], r"a.npy has 3 MoE layers \(0-2\) of 6 experts, but b.npy has 3 .* of 4 experts"),
        (SUM * [[1], [0], [1]], r"b.npy has 2 MoE layers \(0, 2\)"),
        (np.pad(SUM, [(0, 1), (0, 0)]), "b.npy has 4 layers, but a.npy 3"),
    ],
)
def test_files_that_disagree_are_named_with_their_shapes(other, message):
    np.save("a.npy", STEPS)
    np.save("b.npy", other)
    with pytest.raises(InputError, match=message):
        read_loads(["a.npy", "b.npy"])


@pytest.mark.parametrize(
    ("value", "fault"), [(-1, "negative"), (np.nan, "not finite"), (np.inf, "not finite")]
)
def test_a_bad_load_is_named_with_its_place(value, fault):
    loads = STEPS.astype(float)
    loads[4, 1, 2] = value
    np.save("a.npy", loads)
    with pytest.raises(InputError, match=f"a.npy: the load at step 4, layer 1, expert 2 is {fault}"):
        read_loads(["a.npy"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "[[1, 2], [3]]", "rows of different lengths"),
        ("a.json", '{"loads": [[1, 2], [3]]}', "rows of different lengths"),
        ("a.json", "[[1, null]]", "holds 'None'"),
        ("a.json", "[[0, 0]]", "every load in a.json is zero"),
        ("a.json", "[[[[1]]]]", r"has shape \(1, 1, 1, 1\)"),
        ("a.json", '{"model": "m"}', "has no array .* keys: model"),
        ("a.json", '{"physical_to_logical_map": [[0, 1]]}', "give it as --previous"),
        ("a.json", '{"records": [], "last_physical_to_logical_map": []}', "recorder-mode stat"),
        ("a.json", '{"routed_experts": "AAAA"}', "not a .npy file in base64"),
        ("a.json", "[[1, 2", "a.json is damaged"),
        ("a.jsonl", "[1]\n[", "line 2: not JSON"),
        ("a.npz", "PK\x03\x04", "a.npz is damaged"),
        ("a.pt", "words", "a.pt is damaged"),
        ("rank0.safetensors", "words", "is damaged"),
        ("a.npy", "", "a.npy is empty"),
        ("a.xlsx", "words", "cannot tell the format"),
    ],
)
def test_a_file_that_holds_no_loads_is_refused_with_the_cause(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_loads([name])


def test_a_model_is_told_from_loads():
    Path("model").mkdir()
    save_json("model/config.json", {})
    for name in ("model", "owner/name"):
        with pytest.raises(InputError, match="add --text"):
            read_loads([name])


class MakesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_nothing_in_a_file_is_run():
    torch.save({"logical_count": MakesAFile()}, "a.pt")
    np.save("a.npy", np.array([MakesAFile()]), allow_pickle=True)
    Path("a.yaml").write_text("!!python/object/apply:os.mkdir [ran]")
    for name in ("a.pt", "a.npy", "a.yaml"):
        with pytest.raises(InputError, match=name):
            read_loads([name])
    assert not Path("ran").exists()
