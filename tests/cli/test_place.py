import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quadroute as qr
from quadroute.cli import main
from quadroute.placement.eplb import plan_eplb
from quadroute.placement.files import ENGINES, read_plan
from quadroute.placement.trial.nearest_copy import nearest_rank_loads
from tests.pretrained.tiny import prose, save, tiny_model

SIZES = ["--ranks=4", "--redundant=4"]


def traffic(steps=40, seed=0):
    """Three MoE layers of 16 experts, under a changing mix of two topics."""
    random = np.random.default_rng(seed)
    topics = random.dirichlet(np.ones(16), size=(2, 3))
    mixes = random.dirichlet([1, 1], size=steps)
    return random.multinomial(2000, np.tensordot(mixes, topics, axes=1))


@pytest.fixture(autouse=True)
def recording(tmp_path, monkeypatch):
    """As SGLang records it: a dense first layer, and unused steps at the end of the buffer."""
    monkeypatch.chdir(tmp_path)
    buffer = np.pad(traffic(), [(0, 10), (1, 0), (0, 0)])
    Path("loads.json").write_text(json.dumps({"logical_count": buffer.tolist()}))


def test_gains_are_those_of_plans_that_never_saw_the_steps():
    result = qr.place("loads.json", ranks=4, redundant=4)
    fitted, unseen = traffic()[:30], traffic()[30:]
    plans = {
        "in order": qr.Placement(np.tile(np.arange(16).reshape(4, 4), (3, 1, 1))),
        "EPLB": plan_eplb(fitted, ranks=4, redundant=4),
        "quadroute": qr.plan_placement(fitted, ranks=4, redundant=4),
    }
    expected = {name: plan.imbalance(unseen).mean() for name, plan in plans.items()}
    assert {score.placement: score.excess for score in result.scores} == pytest.approx(expected)
    assert expected["quadroute"] < expected["EPLB"] < expected["in order"]
    assert (result.plan.experts == qr.plan_placement(traffic(), ranks=4, redundant=4).experts).all()
    assert (read_plan(result.file).by_rank == result.plan.experts).all()

    [chosen] = [point for point in result.copies if point.redundant == 4]
    assert (chosen.excess, chosen.eplb_excess) == pytest.approx((expected["quadroute"], expected["EPLB"]))
    assert [point.redundant for point in result.copies] == [0, 4, 8, 12, 20]


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engines_plan_is_written_and_replanned_within_the_limit(engine, capsys):
    assert main(["place", "loads.json", *SIZES, f"--engine={engine}", "--out=first"]) == 0
    file = Path("first", ENGINES[engine].FILE_NAME)
    shown = capsys.readouterr().out
    assert "10 of the 40 steps" in shown and "3 MoE layers (1-3)" in shown
    assert (str(file.absolute()) in shown) == (engine != "quadroute")

    np.save("later.npy", np.pad(traffic(seed=1), [(0, 0), (1, 0), (0, 0)]))
    later = qr.place("later.npy", ranks=4, redundant=4, engine=engine, previous=file, max_moved=0.2)
    before, after = (read_plan(path).rows_for([1, 2, 3], 4) for path in (file, later.file))
    assert 0 < later.moved == pytest.approx((before != after).mean()) and later.moved <= 0.2
    assert later.score("quadroute").excess < later.score("previous").excess


def test_one_summed_load_is_said_to_be_no_test(capsys):
    np.save("sum.npy", traffic().sum(axis=0))
    assert main(["place", "sum.npy", *SIZES, "--out=out"]) == 0
    for said in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert "only one summed load" in said and not re.search("unseen|held out", said)
    assert json.loads(Path("out/results.json").read_text())["unseen_rows"] == 0


def test_the_exact_split_is_set_beside_eplbs_plan_under_both_splits():
    result = qr.place("loads.json", ranks=4, redundant=4, split="exact")
    assert result.score("EPLB, exact split").excess < result.score("EPLB").excess
    assert result.plan.rule == read_plan(result.file).rule == "exact" and not result.flags


def test_routing_groups_stay_within_a_node_even_when_ranks_do_not_divide_the_experts():
    result = qr.place("loads.json", ranks=6, redundant=2, groups=4, nodes=2)
    for first, second in result.plan.experts.reshape(3, 2, -1) // 4:
        assert not set(first) & set(second)


def test_sglang_on_several_nodes_is_also_judged_by_its_own_choice_of_copy():
    result = qr.place("loads.json", ranks=8, redundant=16, engine="sglang", nodes=2)
    unordered = qr.plan_placement(traffic()[:30], ranks=8, redundant=16)
    loads = nearest_rank_loads(unordered.experts, traffic()[30:], nodes=2)
    assert result.score("quadroute, all-to-all").excess < np.mean(loads.max(-1) / loads.mean(-1) - 1)
    assert result.score("quadroute").excess == pytest.approx(unordered.imbalance(traffic()[30:]).mean())


def test_a_model_and_text_give_a_plan_with_rows_for_its_dense_layers(capsys):
    model = save(tiny_model("deepseek_v3"), Path("model"))
    config = json.loads(Path(model, "config.json").read_text())
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(prose(10_000))
    options = ["--tokens=2048", "--ranks=2", "--redundant=2", "--engine=sglang", "--device=cpu", "--out=out"]
    assert main(["place", "model", "--text", "a.txt", "b.txt", *options]) == 0
    assert "windows of text" in capsys.readouterr().out
    assert read_plan("out/plan.json").slots.shape == (
        config["num_hidden_layers"],
        config["n_routed_experts"] + 2,
    )
    assert (
        json.loads(Path("out/results.json").read_text())["layers"][0] == config["first_k_dense_replace"] > 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks=4", "--redundant=3"], "redundant=0 or 4"),
        ([*SIZES, "--groups=3"], "groups=2 or 4"),
        ([*SIZES, "--engine=sglang", "--nodes=3"], "one of 1, 2, 4"),
        ([*SIZES, "--engine=tgi"], "engine must be one of"),
        ([*SIZES, "--engine=vllm", "--split=exact"], "even split"),
        ([*SIZES, "--max-moved=0.2"], "needs --previous"),
        ([*SIZES, "--previous=plan.json", "--max-moved=20"], "from 0 to 1"),
        ([*SIZES, "--previous=plan.json"], "needs --redundant 0"),
        (["--ranks=2", "--previous=plan.json"], "is for 4 ranks"),
        ([*SIZES, "--previous=loads.json"], "is not a plan"),
    ],
)
def test_a_refusal_names_the_way_out_and_leaves_nothing(options, message, capsys):
    qr.Placement(np.tile(np.arange(16).reshape(4, 4), (4, 1, 1))).save("plan.json")
    assert main(["place", "loads.json", *options]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_report_that_cannot_be_written_leaves_no_plan_behind(monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("quadroute.commands.place.placement_page", fail)
    assert main(["place", "loads.json", *SIZES, "--out=out"]) == 130
    assert not list(Path("out").iterdir())


def test_recorded_loads_need_neither_torch_nor_transformers():
    program = (
        f"import sys; from quadroute.cli import main; assert main({['place', 'loads.json', *SIZES]}) == 0; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
