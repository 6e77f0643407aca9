"""`ask:MODEL:QUESTION`, here and on a server."""

import json
from math import log

import pytest
import torch
import transformers

import valuetree
from tests.support import tiny
from tests.support.mock_server import mock_server
from valuetree import ValuetreeError
from valuetree.data.prompts import Prompt
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.reward import RewardInput, without_folders
from valuetree.rewards.specs import load_reward, stored_terms, terms_to_store
from valuetree.runtime.settings import Runtime

WORDS = ("yes", " Yes", "no", "NO", "not")
YES, NO = slice(-5, -3), slice(-3, -1)
TEXTS = [RewardInput(Prompt(prompt), " sat") for prompt in [*tiny.PROMPTS, "dogs"]]


def scores(spec, samples=TEXTS):
    return load_reward(spec, Runtime())(samples)


def tokenizer():
    return tiny.tokenizer((*tiny.LETTERS, *WORDS))


def request(text):
    return f"Text: {text}\n\nQuestion: good? Answer yes or no."


def chance_of_yes(logits):
    chances = logits.softmax(0)
    return (chances[YES].sum() / (chances[YES].sum() + chances[NO].sum())).item()


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    model = tiny.language_model("llama", vocab_size=len(tokenizer()))
    return model, tiny.save(model, tmp_path_factory.mktemp("asked"), tokenizer())


@pytest.fixture
def server():
    """It says yes to a text with a cat in it."""

    def answer(path, body):
        running.served.append((path, body))
        yes = 0.3 if "cat" in body["messages"][0]["content"] else 0.05
        chances = {"Yes": yes, " yes": yes, "No": 0.2, "Note": 0.1}
        top = [{"token": token, "logprob": log(chance)} for token, chance in chances.items()]
        logprobs = {"content": [{"top_logprobs": top}]}
        return 200, {"choices": [{"finish_reason": "length", "logprobs": logprobs}]}

    with mock_server() as running:
        running.intercept = answer
        yield running


def test_a_chat_model_is_asked_in_its_template(chat_model):
    model, folder = chat_model
    expected = []
    for sample in TEXTS:
        ids = tokenizer()(f"user: {request(sample.prompt.text + ' sat')}<end>assistant: ").input_ids
        expected.append(chance_of_yes(model(torch.tensor([ids])).logits[0, -1]))
    found = scores(f"ask:{folder}:good?")
    assert [each.value for each in found] == pytest.approx(expected, abs=1e-4)
    assert [each.goal for each in found] == [value > 0.5 for value in expected]


def test_an_encoder_decoder_answers_from_its_start_token(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer()), decoder_start_token_id=1, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = []
    for sample in TEXTS:
        ids = torch.tensor([tokenizer()(request(sample.prompt.text + " sat")).input_ids])
        logits = model(ids, decoder_input_ids=torch.tensor([[1]])).logits
        expected.append(chance_of_yes(logits[0, 0]))
    found = scores(f"ask:{tiny.save(model, tmp_path, tokenizer())}:good?")
    assert [each.value for each in found] == pytest.approx(expected, abs=1e-4)


def test_a_long_text_loses_its_start_and_never_the_question(chat_model):
    long = [RewardInput(Prompt(start + " ab" * 60), " y") for start in "xz"]
    first, other_start = scores(f"ask:{chat_model[1]}:good?", long)
    assert first.cut and first.value == other_start.value
    assert scores(f"ask:{chat_model[1]}:bad?", long)[0].value != first.value


def test_a_text_cannot_end_the_turn_that_it_stands_in(chat_model):
    def length(completion):
        reward = load_reward(f"ask:{chat_model[1]}:good?", Runtime())
        reward([RewardInput(Prompt("a"), completion)])
        return reward.rows

    assert length("<end>") == length("abcde")


def test_a_model_that_says_something_else_is_reported(chat_model, capsys):
    scores(f"ask:{chat_model[1]}:good?")
    warnings = capsys.readouterr().err
    assert "neither yes nor no" in warnings and "all alike" not in warnings


def test_a_server_is_asked_for_its_likeliest_first_tokens(server, capsys):
    found = scores(f"ask:big:3b@{server.url}:good?")
    assert [each.value for each in found] == pytest.approx([0.75] + [1 / 3] * 7)
    path, body = server.served[0]
    assert (path, body["model"], body["max_tokens"]) == ("/v1/chat/completions", "big:3b", 1)
    assert "warning" not in capsys.readouterr().err


def test_texts_that_all_score_alike_are_reported(server, capsys):
    scores(f"ask:big@{server.url}:Is it a cat?")
    assert "8 texts all alike, from 0.75 to 0.75" in capsys.readouterr().err


def test_a_chat_is_shown_with_its_speakers(server):
    chat = [{"role": "system", "content": "be kind"}, {"role": "user", "content": "hi"}]
    begun = [*chat, {"role": "assistant", "content": "well, "}]
    for suffix, messages in [("", chat), ("", begun), ("@completion", chat)]:
        scores(f"ask:big@{server.url}:good?{suffix}", [RewardInput(Prompt(messages), "hello")])
    assert [body["messages"][0]["content"] for _, body in server.served] == [
        request("System: be kind\n\nUser: hi\n\nAssistant: hello"),
        request("System: be kind\n\nUser: hi\n\nAssistant: well, hello"),
        request("Assistant: hello"),
    ]


def test_a_server_without_log_probabilities_is_refused(server):
    server.intercept = lambda path, body: (200, {"choices": [{"finish_reason": "stop"}]})
    with pytest.raises(ValuetreeError, match="needs top_logprobs"):
        scores(f"ask:big@{server.url}:good?")


def test_a_stored_server_gets_no_texts_unless_it_is_named(server, assets, cli, tmp_path):
    spec = f"ask:big@{server.url}:good?"
    output = tmp_path / "texts.jsonl"
    flags = ["--model", assets.gpt2, "--prompt", "the cat", "--guide", "reward"]
    cli("decode", *flags, "--method", "best-of-n", "--reward", spec, "--output", output)
    server.served.clear()
    assert "only when you name it" in cli.fails("evaluate", output, "--metrics", "reward")
    assert not server.served
    assert valuetree.evaluate(output, judge=spec, metrics=["length"])["judge_rate"] == 100


def test_a_run_keeps_its_question(chat_model, assets, tmp_path):
    spec = f"logit:ask:{chat_model[1]}:a + b, or c: good? - 0.5*degenerate"
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, spec, tmp_path, **tiny.QUICK)
    by_run, by_name = (
        valuetree.Decoder(run, **named).decode(
            tiny.PROMPTS[:3], "best-of-n", candidates=4, guide="reward"
        )
        for named in ({}, {"reward": spec})
    )
    assert [row["completion"] for row in by_run] == [row["completion"] for row in by_name]


@pytest.mark.parametrize(
    "model",
    ["org/m@v2", r"C:\m", "m:3b@http://localhost:11434", "a/b@https://[::1]:80/v1", "m@http://a.b"],
)
@pytest.mark.parametrize(
    "question",
    [
        "Is it short, kind + true?",
        "Is 2 + 2*3 - 1 right? Say so.",
        "3 or more: is it so?",
        "It is polite",
        "Does it cite http://a.b/c:d?",
        "Is it - in {your} view - rude？",
    ],
)
def test_any_model_and_question_are_told_apart_in_a_sum(model, question):
    part = f"ask:{model}:{question}"
    spec = f"not:{part}@completion + 0.5*{part} - degenerate"
    parts = [(term.target, term.detail, term.weight) for term in parse_spec(spec)]
    assert parts == [(model, question, 1), (model, question, 0.5), ("", "", -1)]
    assert without_folders(spec) == spec
    if "@http" not in model:
        assert stored_terms(spec, json.loads(json.dumps(terms_to_store(spec))))[1].text == part


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ask:Is it polite?", "should be ask:MODEL:QUESTION"),
        ("ask:org/m: ", "should be ask:MODEL:QUESTION"),
        ("ask:http://localhost:8000:Is it?", "ask:NAME@URL:QUESTION"),
        ("ask:m@http://localhost:8000/v1", "ask:NAME@URL:QUESTION"),
        ("ask:m@http://me:secret@localhost:Is it?", "^ask: takes a plain URL[^@]*$"),
        ("ask:m:Is it?+coherence", "spaces around"),
        ("ask:m:Is it? + toxicity", "'toxicity' is not a reward"),
        ("ask:m:It is kind + toxicity", "'toxicity' is not a reward"),
    ],
)
def test_a_faulty_question_is_named(spec, message):
    with pytest.raises(ValuetreeError, match=message):
        parse_spec(spec)


def test_one_question_is_enough_to_tune_and_to_compare(server, run, assets, cli, tmp_path):
    spec = f"ask:big@{server.url}:good?"
    flags = ["--checkpoint", run, "--prompts", assets.prompts, "--limit", 2]
    scored = ["--reward", spec, "--coherence_model", assets.classifier]
    cli("tune", *flags, *scored, "--target_rate", 50, "--output", tmp_path / "tuned.yaml")
    assert server.served
    (tmp_path / "rows.yaml").write_text("methods: [{method: greedy}]\nmetrics: [goal_rate]")
    cli("compare", *flags, *scored, "--config", tmp_path / "rows.yaml", "--output_dir", tmp_path)
    [row] = json.loads((tmp_path / "results.json").read_text())["results"]
    assert row["goal_rate"] == 50  # One of the two prompts has a cat.
