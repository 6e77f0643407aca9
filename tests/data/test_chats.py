"""All of a chat reaches the model, or an error names what does not."""

import copy
import json
import re
from random import Random

import pytest

from tests.support import tiny
from valuetree.data.chats import as_openai, read_messages
from valuetree.data.prompts import as_chats, from_memory
from valuetree.errors import ValuetreeError
from valuetree.models.tokenization import render_chat
from valuetree.runtime.settings import ChatSettings

CALL = {"type": "function", "function": {"name": "add", "arguments": {"to": 1}}}


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def rendered(row, template, **settings):
    tokenizer = copy.copy(tiny.tokenizer())
    tokenizer.chat_template = template
    [prompt] = as_chats(from_memory([row]), ChatSettings(**settings))
    return render_chat(tokenizer, prompt)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (said("developer", "a"), said("system", "a")),
        (said("Human", "a", tool_calls=None), said("user", "a")),
        ({"from": "observation", "value": "a"}, said("tool", "a")),
        (said("critic", "a", name="b"), said("critic", "a", name="b")),
        (said("user", [{"type": "text", "text": "a"}, "b"]), said("user", "a\nb")),
        (
            said("assistant", "", tool_calls=[{"name": "add", "input": {"to": 1}}]),
            said("assistant", "", tool_calls=[CALL]),
        ),
        (said("gpt", "a", reasoning="b"), said("assistant", "a", reasoning_content="b")),
        (
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            said("assistant", "", tool_calls=[CALL]),
        ),
        (
            said("assistant", None, function_call={"name": "add", "arguments": '{"to": 1}'}),
            said("assistant", "", tool_calls=[CALL]),
        ),
    ],
)
def test_other_tools_messages_become_ours(given, expected):
    assert read_messages([given], "here") == [expected]
    assert read_messages(as_openai([expected]), "here") == [expected]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("user", [{"type": "image_url", "image_url": "a.png"}]), "only text.*image_url"),
        (said("user", "a", images=["a.png"]), "only text.*images"),
        ({"role": "user", "text": "a"}, "needs a role and content"),
        (said("assistant", "", tool_calls=[{"id": "1"}]), "needs a function with a name"),
        (said("assistant", "a", reasoning="\ud83d"), "half of a Unicode"),
    ],
)
def test_what_cannot_be_read_is_named(message, cause):
    with pytest.raises(ValuetreeError, match=cause):
        from_memory([{"messages": [said("user", "hi"), message]}])


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "q", "System": "s"}, {}, "system: s<end>user: q"),
        ({"prompt": "q", "system": "s"}, {"system": "t"}, "system: s<end>user: q"),
        ({"messages": [said("user", "q")], "system": "s"}, {}, "system: s<end>user: q"),
        (
            {"prompt": "q", "messages": [said("system", "s")]},
            {"chat": True},
            "system: s<end>user: q",
        ),
        ({"prompt": "q", "history": '[["a", "b"]]'}, {}, "user: a<end>assistant: b<end>user: q"),
        ({"question": "q", "context": "c"}, {"chat": True}, "user: c\n\nq"),
        ({"prompt": "q", "context": ["c", "d"]}, {"chat": True}, "user: c\n\nd\n\nq"),
        ({"question": "q", "passage": "c"}, {"chat": True}, "user: c\n\nq"),
        ({"messages": [said("user", "q")], "documents": [{"a": "c"}]}, {}, 'user: {"a": "c"}\n\nq'),
        ({"instruction": "q", "input": [0, "c"]}, {"chat": True}, "user: q\n\n0\n\nc"),
        ({"prompt": "q", "system_instruction": said("system", "s")}, {}, "system: s<end>user: q"),
        (
            {"prompt": "q", "messages": [said("user", "a"), said("gpt", "b"), said("user", "q")]},
            {"chat": True},
            "user: a<end>assistant: b<end>user: q",
        ),
        ({"prompt": "q", "tools": [CALL]}, {"chat": True}, "add,user: q"),
    ],
)
def test_the_columns_beside_a_request_join_its_chat(row, settings, expected):
    template = "{% for t in tools or [] %}{{ t.function.name }},{% endfor %}" + tiny.TEMPLATE
    assert rendered(row, template, **settings) == f"{expected}<end>assistant: "


def test_a_plain_text_says_which_columns_it_leaves_out(capsys):
    row = {"prompt": "q", "system": "s", "context": "c"}
    assert as_chats(from_memory([row]), ChatSettings(chat=False))[0].content == "q"
    assert "does not read its system or context" in capsys.readouterr().err


def test_a_row_with_images_says_that_they_go_unread(capsys):
    as_chats(from_memory([{"messages": [said("user", "q")], "images": ["a.png"]}]), ChatSettings())
    assert "prompt 0 has images" in capsys.readouterr().err


def test_a_dropped_message_is_found_although_another_has_its_text():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(ValuetreeError, match=r"drops the content of message 1 \(system\)"):
        rendered([said("system", "yes"), said("user", "yes")], template)


def test_a_template_that_takes_only_parts_gets_parts():
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert rendered([said("user", "hi")], template) == "hi"


def test_only_the_reasoning_of_earlier_answers_may_be_left_out():
    thought = said("assistant", "a", reasoning_content="hm")
    assert "hm" not in rendered([said("user", "q"), thought, said("user", "r")], tiny.TEMPLATE)
    with pytest.raises(ValuetreeError, match="drops the reasoning_content of message 2"):
        rendered([said("user", "q"), thought, said("tool", "r")], tiny.TEMPLATE)


def random_template(random):
    roles = [role for role in ("system", "user", "assistant", "tool") if random.random() < 0.9]
    content = random.choice(["m.content", "m.content | trim", "m.content | tojson"] * 3 + ["''"])
    pieces = [
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}",
        "{{ m.reasoning_content }}",
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
    ]
    tools, reasoning, calls = (piece if random.random() < 0.8 else "" for piece in pieces)
    turns = random.choice(["messages"] * 5 + ["messages[-2:]"])
    loop = f"{{% for m in {turns} if m.role in {roles} %}}"
    return f"{tools}{loop}{reasoning}{calls}{{{{ {content} }}}}{{% endfor %}}"


def random_row(random):
    """A row, and the field that each of its words is in. No reasoning comes before a request."""
    fields = {}

    def word(field):
        fields[f"word{len(fields)}x"] = field
        return list(fields)[-1]

    row = {"messages": [said(random.choice(["user", "human"]), word("content"))]}
    for _ in range(random.randrange(4)):
        role = random.choice(["developer", "gpt", "assistant", "tool", "observation", "narrator"])
        message = said(role, random.choice([str, lambda text: [{"text": text}]])(word("content")))
        if random.random() < 0.3:
            message[random.choice(["reasoning", "thinking"])] = word("reasoning_content")
        if random.random() < 0.3:
            message["tool_calls"] = [{"name": word("tool_calls")}]
        row["messages"].append(message)
    row["messages"].append(said("tool", word("content")))
    if random.random() < 0.3:
        row["system"] = word("content")
    if random.random() < 0.3:
        row["history"] = [[word("content"), word("content")]]
    if random.random() < 0.3:
        row["tools"] = json.dumps([{"name": word("tools")}])
    return row, fields


def test_random_chats_are_written_whole_or_the_lost_part_is_named():
    random = Random(0)
    outcomes = set()
    for _ in range(200):
        template = random_template(random)
        row, fields = random_row(random)
        tokenizer = copy.copy(tiny.tokenizer())
        tokenizer.chat_template = template
        [prompt] = from_memory([row])
        plain = tokenizer.apply_chat_template(
            prompt.content, tokenize=False, **prompt.template_options
        )
        lost = {field for word, field in fields.items() if word not in plain}
        try:
            assert render_chat(tokenizer, prompt) == plain
            assert not lost
            outcomes.add("whole")
        except ValuetreeError as error:
            field, number = re.search(r"drops the (\w+)(?: of message (\d+))?", str(error)).groups()
            assert field in lost
            named = json.dumps(prompt.content[int(number) - 1][field]) if number else row["tools"]
            assert any(word not in plain for word in re.findall(r"word\d+x", named))
            outcomes.add(field)
    assert outcomes == {"whole", "content", "reasoning_content", "tool_calls", "tools"}
