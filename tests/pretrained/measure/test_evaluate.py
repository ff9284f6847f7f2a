import json

import numpy as np
import pytest
import torch

import quadroute as qr
from quadroute.cli import main
from quadroute.pretrained.measure.quality import summarise
from tests.pretrained.tiny import conversations, load, prose, save, tiny_model, tiny_tokenizer, write_chat


@pytest.mark.parametrize("family", ["olmoe", "llama"])
def test_chat_scores_match_a_plain_loop_over_the_assistants_tokens(saved, tmp_path, family, device):
    chat = write_chat(tmp_path / "chat.jsonl", 30)
    result = qr.evaluate(saved("mixtral"), saved(family), chat, device=device, out=tmp_path / "out")
    quality, models, rows = result.files[str(chat)], [load(saved("mixtral")), load(saved(family))], []
    for messages in conversations(30):
        ids = torch.tensor(tiny_tokenizer().apply_chat_template(messages)["input_ids"])
        answer = len(messages[1]["content"]) + 1
        p, q = (m(ids[None]).logits[0, -answer - 1 : -1].detach().log_softmax(-1) for m in models)
        losses = [-each.gather(1, ids[-answer:, None])[:, 0] for each in (p, q)]
        rows.append(torch.stack([(p.exp() * (p - q)).sum(1), p.argmax(1) == q.argmax(1), *losses], 1))
    kl, agreement, original_loss, loss = torch.cat(rows).mean(0).tolist()

    assert (quality.documents, quality.tokens) == (30, sum(map(len, rows)))
    estimates = [
        quality.kl,
        quality.top1_agreement,
        quality.original_perplexity,
        quality.perplexity,
        quality.damage,
    ]
    expected = [kl, agreement, np.exp(original_loss), np.exp(loss), loss - original_loss]
    assert [estimate.value for estimate in estimates] == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert all(estimate.low <= estimate.value <= estimate.high for estimate in estimates)


def test_the_command_scores_each_file_and_a_model_agrees_with_itself(saved, text, tmp_path):
    model, files = str(saved("qwen2_moe")), [str(text), str(write_chat(tmp_path / "chat.jsonl", 1))]
    assert (
        main(["evaluate", model, model, "--text", *files, "--tokens=512", f"--out={tmp_path / 'out'}"]) == 0
    )
    scores = json.loads((tmp_path / "out/results.json").read_text())["files"]
    assert list(scores) == files and scores[files[1]]["kl"]["low"] is None
    assert all(s["kl"]["value"] < 1e-6 and s["top1_agreement"]["value"] == 1 for s in scores.values())


def test_padding_does_not_pass_the_last_learned_position(text, tmp_path):
    model = save(tiny_model("gpt2", max_position_embeddings=50), tmp_path / "model")
    quality = qr.evaluate(model, model, text, tokens=500, out=tmp_path / "out").files[str(text)]
    assert quality.tokens == 490 and quality.kl.value < 1e-6


def test_answers_that_all_start_past_the_cut_are_named(saved, tmp_path):
    rows = [{"question": "why? " * 20, "answer": "because"}]
    with pytest.raises(qr.InputError, match="within its first 64 tokens"):
        qr.evaluate(saved("mixtral"), saved("mixtral"), rows, out=tmp_path / "out")


def test_different_vocabularies_are_refused(saved, text, tmp_path):
    other = save(tiny_model("mixtral", vocab_size=300), tmp_path / "other")
    with pytest.raises(qr.InputError, match="different vocabularies"):
        qr.evaluate(saved("mixtral"), other, text, out=tmp_path / "out")


def test_intervals_are_as_wide_as_the_spread_between_documents():
    totals = torch.full((100, 5), 500.0, dtype=torch.float64)
    totals[:, 1] *= 1 + 0.1 * torch.randn(100)
    kl = summarise(totals).kl
    assert kl.high - kl.low == pytest.approx(2 * 1.96 * float(totals[:, 1].std()) / 500 / 10, rel=0.1)


def test_rows_in_python_and_a_named_column_among_blank_files_score_alike(saved, tmp_path):
    models, lines = [str(saved("mixtral")), str(saved("olmoe"))], prose(500).splitlines()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").write_text("".join(json.dumps({"body": line}) + "\n" for line in lines))
    (tmp_path / "data/blank.txt").write_text("\n")
    assert (
        main(["evaluate", *models, f"--text={tmp_path / 'data'}", "--column=body", f"--out={tmp_path / 'a'}"])
        == 0
    )
    [from_file] = json.loads((tmp_path / "a/results.json").read_text())["files"].values()
    [from_list] = qr.evaluate(*models, lines, out=tmp_path / "b").files.values()
    assert (from_file["documents"], from_file["kl"]["value"]) == (10, from_list.kl.value)
