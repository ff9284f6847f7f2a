from importlib.util import find_spec
from pathlib import Path

import pytest

from quadroute.pretrained.calibration.conversations import encode_conversation
from quadroute.runtime.errors import InputError
from tests.pretrained.tiny import TEMPLATE, tiny_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "TOOL-HELP",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}},
            },
        },
    }
]


def call(city):
    return {
        "id": f"call{city}"[:9],
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": city}},
    }


AGENT = [
    {"role": "user", "content": "QUESTION-1"},
    {"role": "assistant", "content": None, "tool_calls": [call("Paris")]},
    {"role": "tool", "name": "weather", "tool_call_id": "callParis", "content": "RESULT-1"},
    {"role": "assistant", "content": "ANSWER-1"},
    {"role": "user", "content": "QUESTION-2"},
    {"role": "assistant", "tool_calls": [call("Quito")]},
    {"role": "tool", "name": "weather", "tool_call_id": "callQuito", "content": "RESULT-2"},
    {"role": "assistant", "content": "ANSWER-2", "reasoning_content": "THOUGHT", "thinking": "THOUGHT"},
]


def encoded(messages, template=TEMPLATE, /, **variables):
    """The whole text, and the part of it that is scored."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<end>"
    ids, scored = encode_conversation(messages, variables, tokenizer, 10_000)
    return tokenizer.decode(ids), tokenizer.decode(
        [i for i, counts in zip(ids, scored, strict=True) if counts]
    )


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "mistral_nemo"]
)
def test_real_templates_get_tools_calls_and_reasoning_and_only_the_assistant_is_scored(name):
    if not (trl := find_spec("trl")):
        pytest.skip("needs the chat templates that TRL ships")
    template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    text, scored = encoded(AGENT, template, tools=TOOLS)
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<end>"
    assert text == tokenizer.apply_chat_template(AGENT, TOOLS, chat_template=template, tokenize=False)
    assert "TOOL-HELP" in text and ("THOUGHT" in scored) == ("THOUGHT" in text)
    assert all(words in scored for words in ("Paris", "Quito", "ANSWER-1", "ANSWER-2"))
    assert not any(words in scored for words in ("QUESTION", "RESULT", "TOOL-HELP"))


def test_a_call_is_scored_from_its_first_character_to_the_end_of_its_turn():
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}[{{ c.function.name }}]{% endfor %}"
    )
    assert encoded(AGENT[:4], template)[1] == "[weather]<end>ANSWER-1<end>"
    assert encoded(AGENT[:4])[1] == "<end>ANSWER-1<end>"


PARTS = [{"type": "image"}, {"type": "text", "text": "Look"}]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{% for p in m.content %}{{ p.text or '[picture]' }}{% endfor %}", "[picture]Look"),
        ("{{ m.content }}", "Look"),
        ("{{ '' + m.content }}", "Look"),
        ("{{ m.content if m.content is string }}", "Look"),
    ],
    ids=["takes parts", "prints them", "fails on them", "drops them"],
)
def test_parts_reach_a_template_that_takes_them_and_are_joined_for_any_other(content, expected):
    messages = [{"role": role, "content": PARTS} for role in ("user", "assistant")]
    text, scored = encoded(messages, TEMPLATE.replace("{{ m.content }}", content))
    assert (text, scored) == (f"<user>{expected}<end><assistant>{expected}<end>", f"{expected}<end>")


def test_a_rows_keys_reach_the_template_but_cannot_choose_it():
    options = {"chat_template": "ruined", "tokenize": True, "eos_token": "!", "messages": [], "self": 0}
    text, _ = encoded(AGENT[:1], "{{ style }}{{ eos_token }}" + TEMPLATE, style="terse", **options)
    assert text == "terse<end><user>QUESTION-1<end>"


@pytest.mark.parametrize("template", ["{{ raise_exception('no way') }}", "{{ 1 + 'no way' }}"])
def test_a_conversation_that_cannot_be_rendered_is_refused(template):
    with pytest.raises(InputError, match="refuses the conversation that opens 'QUESTION-1'"):
        encoded(AGENT, template)
