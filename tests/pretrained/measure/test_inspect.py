import json

import numpy as np
import pytest
import torch

import quadroute as qr
from quadroute.cli import main
from quadroute.pretrained.calibration.splits import TextOptions, windows_to_route
from quadroute.pretrained.measure import inspection
from quadroute.pretrained.measure.loads import record_loads
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.report.inspection import budget_table
from tests.pretrained.tiny import load, prose, save, tiny_model


def test_loads_are_the_stock_routers_and_planted_faults_are_found(text, tmp_path, device):
    model = tiny_model("gpt_oss")
    block = model.model.layers[1].mlp
    block.router.bias.data[5] = -50
    for weights in block.experts.parameters():
        weights.data[6] = weights.data[2]
    source = save(model, tmp_path / "source")
    result = qr.inspect(source, text, tokens=1024, ranks=2, device=device, out=tmp_path / "out")

    chosen = []
    block.router.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    windows = windows_to_route(Checkpoint(source), TextOptions(text=[text], tokens=1024), device)
    model(torch.tensor([window.ids for window in windows]))
    load, layer = torch.bincount(chosen[0].flatten(), minlength=8), result.layers[1]
    assert layer.load == load.tolist() and layer.rank_load == load.view(2, 4).sum(1).tolist()
    assert layer.max_violation == pytest.approx(float(load.max() / load.float().mean() - 1))
    assert layer.unreached == [5]
    assert (layer.overlaps[0].first, layer.overlaps[0].second) == (2, 6) and layer.overlaps[
        0
    ].similarity > 0.9
    assert layer.top_k_errors[1] > layer.top_k_errors[2] > 1e-4 > layer.top_k_errors[3]
    assert layer.expert_errors[3] > layer.expert_errors[5] > 1e-4 > layer.expert_errors[7]


def test_the_table_prices_the_round_shares_of_the_experts(text, tmp_path):
    source = save(tiny_model("mixtral", num_local_experts=32, num_hidden_layers=1), tmp_path / "source")
    rows = budget_table(qr.inspect(source, text, tokens=256, out=tmp_path / "out")).rows
    assert [row[0] for row in rows[2:]] == [f"--keep-experts {count}" for count in range(28, 0, -4)]


def test_the_command_skips_dense_layers_and_keeps_markup_as_text(text, tmp_path, capsys):
    source, out = save(tiny_model("deepseek_v3"), tmp_path / "<b>[red]"), tmp_path / "out"
    capsys.readouterr()
    assert main(["inspect", str(source), "--tokens=256", "--ranks=2", f"--out={out}"]) == 0
    printed = capsys.readouterr()
    assert "--keep-experts 6" in printed.out and "--keep-experts 7" not in printed.out and not printed.err
    assert [layer["index"] for layer in json.loads((out / "results.json").read_text())["layers"]] == [1, 2]
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;[red]" in page and "<b>" not in page and page.count("<img") == 5
    assert main(["inspect", str(source), f"--text={text}", f"--out={out}"]) == 1


def test_a_gain_for_ranks_is_measured_on_windows_that_the_plan_did_not_see(
    saved, text, tmp_path, monkeypatch
):
    planned, plan = [], inspection.even_order
    monkeypatch.setattr(inspection, "even_order", lambda *given: planned.append(given[0]) or plan(*given))
    layer = qr.inspect(saved("mixtral"), text, tokens=1024, ranks=2, out=tmp_path / "out").layers[0]
    unseen, order = np.array(layer.load) - planned[0].sum(0), plan(planned[0], 2, 1)
    expected = [load.reshape(2, 4).sum(1).max() / (unseen.sum() / 2) - 1 for load in (unseen, unseen[order])]
    assert unseen.sum() == 3 * 512 and layer.rank_violation == pytest.approx(expected)


def test_recorded_loads_are_the_stock_routers_window_by_window(saved, device):
    rows = [{"body": line[: 20 + number]} for number, line in enumerate(prose(600).splitlines())]
    checkpoint, model, chosen = Checkpoint(saved("deepseek_v3")), load(saved("deepseek_v3")), []
    loads = record_loads(checkpoint, TextOptions(rows, column="body", tokens=512), device)
    assert (loads.shape, checkpoint.moe_layers, checkpoint.groups) == ((12, 2, 8), [1, 2], 2)
    model.model.layers[2].mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    for row in rows:
        model(torch.tensor([checkpoint.tokenizer.encode(row["body"] + "\n")]))
    expected = [experts.flatten().bincount(minlength=8).tolist() for experts in chosen]
    assert sorted(loads[:, 1].tolist()) == sorted(expected)
