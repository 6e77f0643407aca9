"""Penalties, biases and JSON, while the text is steered."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from transformers import AutoModelForSequenceClassification, RepetitionPenaltyLogitsProcessor

from tests.support import tiny
from tests.support.serving import serving

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "sad", "漢"]},
        "marks": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["mood", "marks"],
    "additionalProperties": False,
}
PENALTIES = [
    {"presence_penalty": 2},
    {"frequency_penalty": 0.4},
    {"frequency_penalty": -0.3, "repetition_penalty": 3},
    {"logit_bias": {"7": 2.5, "9": -1}, "presence_penalty": 0.5},
]


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def plain_greedy(ids, length, body):
    """By OpenAI's formula, and transformers' own penalty."""
    model = tiny.language_model("llama")
    repetition = RepetitionPenaltyLogitsProcessor(float(body.get("repetition_penalty", 1)))
    written = []
    for _ in range(length):
        text = torch.tensor([ids + written])
        with torch.no_grad():
            [logits] = repetition(text, model(text).logits[:, -1])
        for token, count in Counter(written).items():
            logits[token] -= body.get("presence_penalty", 0)
            logits[token] -= count * body.get("frequency_penalty", 0)
        for token, bias in body.get("logit_bias", {}).items():
            logits[int(token)] += bias
        written.append(logits.argmax().item())
    return written


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """A model that can write any byte, under an instruction, with a critic."""
    root = tmp_path_factory.mktemp("json")
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = tiny.TEMPLATE
    size = {"vocab_size": len(tokenizer) + 5, "max_position_embeddings": 256}
    model = tiny.save(tiny.language_model("llama", **size), root / "model", tokenizer)
    critic = tiny.language_model(
        "llama", 1, AutoModelForSequenceClassification, num_labels=1, **size
    )
    critic = tiny.save(critic, root / "critic", tokenizer)
    with serving(
        model=model, critic=critic, method="sample", proxy="prompt:be glad", stop=[","]
    ) as server:
        yield server


def test_penalties_and_biases_change_only_the_requests_that_ask(served):
    ids = tiny.tokenizer()("the cat sat").input_ids
    common = {"model": "unsteered", "prompt": ids, "temperature": 0, "max_tokens": 12}

    def ask(body):
        answer = served.ask(**common, **body, ignore_eos=True, return_token_ids=True)
        return answer["choices"][0]["token_ids"]

    bodies = [{}, *PENALTIES]
    with ThreadPoolExecutor(len(bodies)) as pool:
        found = list(pool.map(ask, bodies))
    assert found == [plain_greedy(ids, 12, body) for body in bodies]
    assert len(set(map(tuple, found))) == len(bodies)


@pytest.mark.parametrize("name", ["guided", "mcts", "stepwise-value", "block-search"])
def test_a_bias_comes_before_the_shortlist_and_leaves_the_logprobs_alone(served, name):
    [first] = served.ask(prompt="a", max_tokens=1, logprobs=34)["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    rarest = min(first.keys() & set(tiny.LETTERS), key=first.get)
    bias = {str(tiny.tokenizer().convert_tokens_to_ids(rarest)): 100}
    narrow = {} if name == "block-search" else {"branching": 1}
    body = {"model": name, "prompt": "a", "logit_bias": bias, "logprobs": 0, **narrow}
    [choice] = served.ask(**body)["choices"]
    assert choice["text"] == rarest * 5
    assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(first[rarest], abs=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        {"dial": 3, "n": 4},
        {"model": "unsteered", "n": 2, "frequency_penalty": 1, "ignore_eos": True},
        {"model": "mcts", "simulations": 2, "branching": 2},
        {"model": "block-search", "num_beams": 2, "candidates": 2},
    ],
    ids=lambda body: body.get("model", "default"),
)
def test_steered_json_follows_its_schema(writer, body):
    for choice in writer.ask(messages=HELLO, seed=0, **following(SCHEMA), **body)["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


def test_steering_chooses_among_what_the_schema_allows(writer):
    body = {"messages": HELLO, "seed": 0, "n": 8, "return_kl": True}
    body |= following({"enum": list(range(10))})
    plain, steered = (writer.ask(**body, dial=dial)["choices"] for dial in (0, 10))
    assert [each["message"] for each in plain] != [each["message"] for each in steered]
    assert all(each["kl"] == 0 for each in plain)
    assert all(each["kl"] > 0.1 for each in steered)


def test_a_json_object_streams_even_if_its_brace_is_banned(writer):
    brace, end = writer.models.loaded.tokenizer.convert_tokens_to_ids(["{", "}"])
    body = {"messages": HELLO, "response_format": {"type": "json_object"}}
    chunks = writer.chunks(**body, logit_bias={brace: -100, end: 100})
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "{}"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "thing"},
        {"$ref": "#/$defs/missing"},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_a_schema_that_cannot_be_followed_is_a_400(writer, schema):
    response = writer.post(messages=HELLO, **following(schema))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "response_format")
