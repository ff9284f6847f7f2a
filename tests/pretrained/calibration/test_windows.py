from dataclasses import replace
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

from quadroute.pretrained.calibration.random_tokens import first_tokens, supplement
from quadroute.pretrained.calibration.windows import draw, total_tokens
from quadroute.pretrained.model.batches import SUPPLEMENT, Batches
from quadroute.text.documents import Document, read_documents
from tests.pretrained.tiny import prose, tiny_tokenizer

CONFIG = SimpleNamespace(max_position_embeddings=256)


def drawn(documents, budgets, tokenizer=None, seed=0):
    return draw(documents, tokenizer or tiny_tokenizer(), CONFIG, budgets=budgets, seed=seed)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return Document("x", [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)])


def test_sets_fill_their_budgets_from_different_passages(text):
    sets = drawn(read_documents(text), [1024, 256, 256])
    assert [sum(len(window.ids) for window in windows) for windows in sets] == [1024, 256, 256]
    sources = [{window.source for window in windows} for windows in sets]
    assert len(set.union(*sources)) == sum(map(len, sources))


def test_the_seed_decides_the_sample(text):
    first, again, other = (drawn(read_documents(text), [512], seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_a_sample_comes_from_all_over_the_text():
    [windows] = drawn((Document(f"{number:05} " * 30) for number in range(10_000)), [4096])
    numbers = [int(tiny_tokenizer().decode(window.ids[:5])) for window in windows]
    assert min(numbers) < 2000 and max(numbers) > 8000


def test_a_short_text_is_used_whole():
    [windows] = drawn([Document(prose(1000))], [100_000])
    assert tiny_tokenizer().decode([token for window in windows for token in window.ids]) == prose(1000)


def test_files_as_people_save_them_give_the_same_tokens(tmp_path, text):
    messy = tmp_path / "mön texte.TXT"
    messy.write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert drawn(read_documents(messy), [2048]) == drawn(read_documents(text), [2048])


def test_every_window_opens_with_the_start_token_of_a_tokenizer_that_has_one(text):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<end>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A", None, [("<end>", 256)])
    [windows] = drawn(read_documents(text), [512], tokenizer)
    assert {(window.ids[0], window.ids.count(256), len(window.ids)) for window in windows} == {(256, 1, 64)}
    assert drawn([Document("<end>rendered")], [512], tokenizer) == drawn(
        [Document("rendered")], [512], tokenizer
    )


def test_only_the_assistant_is_scored_even_when_it_echoes_the_user_or_the_template():
    [[window]] = drawn([chat("yes", "yes", "and?", "assistant")], [2048])
    scored = [token for token, counts in zip(window.ids, window.scored, strict=True) if counts]
    assert tiny_tokenizer().decode(scored) == "yes<end>assistant<end>"


@pytest.mark.parametrize(("answer", "scored", "cost"), [(49, 1000, 2400), (1, 60, 4200)])
def test_a_judged_budget_counts_the_assistants_tokens_up_to_four_times_the_cost(answer, scored, cost):
    documents = [replace(chat("q" * 50, "a" * answer), text="x" * (50 + answer))] * 500
    fitted, judged = draw(documents, tiny_tokenizer(), CONFIG, budgets=[1024], judged=[1024], seed=0)
    assert 1024 <= total_tokens(fitted) < 1150
    assert sum(sum(window.scored) for window in judged) >= scored and total_tokens(judged) <= cost + 100


def test_a_conversation_with_no_answer_calibrates_and_is_not_judged():
    documents = [chat("anyone?"), chat("hi", "ho")] * 20
    fitted, judged = draw(documents, tiny_tokenizer(), CONFIG, budgets=[2048], judged=[2048], seed=0)
    assert len(fitted) + len(judged) == 40 and judged and all(any(window.scored) for window in judged)
    assert draw(documents[:1], tiny_tokenizer(), CONFIG, judged=[2048], seed=0) == [[]]


def test_questions_alone_are_judged_on_every_token():
    fitted, judged = draw(
        [chat("anyone?")] * 4, tiny_tokenizer(), CONFIG, budgets=[128], judged=[128], seed=0
    )
    assert len(fitted) == len(judged) == 2 and all(judged[0].scored[1:])


def test_with_no_chat_template_a_conversation_is_read_as_its_transcript(capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    [[window]] = drawn(read_documents([{"question": "hi", "answer": "ho"}]), [2048], tokenizer)
    assert tokenizer.decode(window.ids) == "user: hi\nassistant: ho\n"
    assert "no chat template" in capsys.readouterr().err


def test_the_supplement_brings_unseen_tokens_and_the_chat_template(text):
    [windows], tokenizer = drawn(read_documents(text), [2048]), tiny_tokenizer()
    plain, conversation = supplement(windows, tokenizer, vocab_size=200, count=2, length=256, seed=0)
    assert len(set(plain.ids) - {token for window in windows for token in window.ids}) > 40
    assert "<assistant>" in tokenizer.decode(conversation.ids)
    assert max(plain.ids) < 200 and not any(plain.scored + conversation.scored)


def test_first_tokens_take_no_padding_and_count_in_early_layers_only(text):
    [windows] = drawn(read_documents(text), [512])
    batches = Batches.of(first_tokens(windows, tiny_tokenizer(), count=10, seed=0) + windows, "cpu")
    assert len(batches.ids) == 522
    assert batches.fitted_on(1, 4).all() and batches.fitted_on(2, 4).equal(batches.sources != SUPPLEMENT)
