import json

import pytest

from quadroute import InputError
from quadroute.text.documents import Document, read_documents

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
SHAPES = {
    "messages": {"messages": CHAT},
    "capitalised roles": {"messages": [{**turn, "role": turn["role"].title() + ":"} for turn in CHAT]},
    "messages in a string": {"messages": json.dumps(CHAT)},
    "bare turns": CHAT,
    "ShareGPT": {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]},
    "Alpaca": {"instruction": "hi", "input": "", "output": "hello"},
    "completion": {"prompt": "hi", "completion": "hello"},
    "completion in turns": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "preference": {"prompt": "hi", "chosen": CHAT},
    "answer": {" Question": "hi", "ANSWER": "hello"},
    "with an empty text column": {"text": None, "question": "hi", "answer": "hello"},
}


def read(row, column=None):
    [document] = read_documents([row], column)
    return document


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_conversation(shape):
    assert read(SHAPES[shape]) == Document("user: hi\nassistant: hello\n", CHAT)


def test_alpaca_keeps_its_input_system_prompt_and_history():
    row = {
        "system": "Be brief.",
        "history": [["hi", "hello"]],
        "instruction": "Add",
        "input": "1 1",
        "output": 2,
    }
    last = [{"role": "user", "content": "Add\n\n1 1"}, {"role": "assistant", "content": "2"}]
    assert read(row).messages == [SYSTEM, *CHAT, *last]


def test_a_chat_row_is_kept_whole():
    parts = [{"type": "image"}, {"type": "text", "text": "Add."}]
    messages = [
        {"role": "user", "content": parts, "name": "Ada"},
        {"role": "assistant", "reasoning_content": "A sum.", "tool_calls": [CALL]},
        {"role": "tool", "content": "1", "tool_call_id": "x"},
    ]
    row = {"messages": messages, "tools": json.dumps(TOOLS), "effort": "low"}
    document = read(row | {"chat_template_kwargs": {"enable_thinking": False}})
    assert document.messages == messages
    assert document.variables == {"tools": TOOLS, "effort": "low", "enable_thinking": False}
    assert document.text.splitlines() == [
        f"tools: {json.dumps(TOOLS)}",
        "user: Add.",
        "assistant: A sum.",
        f"assistant: {json.dumps([CALL])}",
        "tool: 1",
    ]


def test_sharegpt_function_calls_become_tool_calls():
    turns = [
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "1"},
    ]
    assert read({"conversations": turns}).messages == [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "1"},
    ]


@pytest.mark.parametrize(
    "row", [{"messages": CHAT[:1]}, {"prompt": "hi"}, {"question": "hi", "answer": None}]
)
def test_a_conversation_needs_no_answer(row):
    assert read(row).messages == CHAT[:1]


@pytest.mark.parametrize(
    ("result", "content"), [({"c": 9}, {"c": 9}), ([{"c": 9}], '[{"c": 9}]'), ([9], "[9]"), (9, "9")]
)
def test_a_tool_may_return_any_json(result, content):
    document = read({"messages": (*CHAT, {"role": "tool", "content": result})})
    assert document.messages[-1]["content"] == content
    assert document.text.endswith(f"tool: {json.dumps(result)}\n")


def test_blank_rows_are_skipped():
    blank = [
        "",
        None,
        {},
        {"text": " \n", "id": 1},
        {"text": None},
        {"messages": []},
        {"prompt": "", "output": ""},
    ]
    assert list(read_documents([*blank, {"text": "one"}])) == [Document("one\n")]


def test_a_column_can_be_named():
    row = {"text": "no", "Body": "yes", "ask": "hi", "reply": "hello", "dialogue": CHAT}
    assert read(row, "body") == Document("yes\n")
    assert read(row, "ask,reply").messages == read(row, "dialogue").messages == CHAT


@pytest.mark.parametrize(
    ("row", "column", "message"),
    [
        (
            {"title": "a", "body": "b"},
            None,
            "row 1: a row of unknown shape, with the keys 'title', 'body'.*--column",
        ),
        ({"prompt": "hi", "reply": "hello"}, None, "keys 'prompt', 'reply'"),
        ({"text": "a"}, "body", "no column 'body'; its keys are 'text'"),
        ({"text": ["a"]}, None, '"text" must be a string, not list'),
        ({"messages": [{"role": "user", "parts": ["a"]}]}, None, "found the keys 'role', 'parts'"),
        ({"messages": "hi"}, None, '"messages" is a string that does not hold JSON'),
        (3, None, "not int"),
    ],
)
def test_an_unknown_shape_is_refused_with_its_keys(row, column, message):
    with pytest.raises(InputError, match=message):
        read(row, column)
