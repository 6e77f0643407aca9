"""What the server says, against `Decoder` and the model's own forward pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import tiny
from tests.support.serving import serving
from valuetree import Decoder
from valuetree.decode.methods.sample import Sample

CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
LONG = "it was a dark night, and we saw no one at all on the long road that led to the town. "
SETTINGS = {
    "greedy": {},
    "sample": {"temperature": 0.7, "top_p": 0.9, "proxy_strength": 5},
    "best-of-n": {"candidates": 3},
    "stepwise-value": {"branching": 3},
    "mcts": {"simulations": 4, "branching": 3},
    "guided": {"strength": 20, "mix": [2]},
    "block-search": {"block_tokens": 2},
    "vote": {"candidates": 3},
}


def own_logprobs(ids):
    with torch.no_grad():
        return tiny.language_model("llama")(torch.tensor([ids])).logits[0].log_softmax(1)


def test_the_models_are_the_unsteered_one_and_every_method_that_can_run(served, assets):
    names = [model.id for model in served.client.models.list()]
    assert names[:3] == [assets.llama, "default", "unsteered"]
    assert sorted(names[3:]) == sorted(SETTINGS)
    assert served.client.models.retrieve("mcts").max_model_len == 128


def test_methods_asked_at_once_each_give_what_decoding_gives(served, decoder):
    def ask(name):
        body = {"prompt": tiny.PROMPTS[:2], "n": 2, "seed": 3, "max_tokens": 5}
        return served.texts(model=name, **body, **SETTINGS[name])

    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        found = list(pool.map(ask, SETTINGS))
    for (name, settings), texts in zip(SETTINGS.items(), found, strict=True):
        assert texts == decoder.generate(tiny.PROMPTS[:2], name, samples=2, seed=3, **settings)


@pytest.mark.parametrize("name", [None, "default", "its own", "gpt-4o", "mine.py:Mine"])
def test_every_name_is_steered(served, decoder, assets, name):
    name = assets.llama if name == "its own" else name
    expected = decoder.generate(["a"], "guided", strength=3, samples=8, seed=1)
    answer = served.ask(model=name, prompt="a", n=8, seed=1)
    assert [choice["text"] for choice in answer["choices"]] == expected
    assert answer["model"] == (name if name == assets.llama else "default")


def test_unsteered_takes_nothing_from_the_proxy(served, plain):
    expected = plain.generate(["a"], samples=8, seed=1, max_new_tokens=5)
    assert served.texts(model="unsteered", prompt="a", n=8, seed=1) == expected
    assert served.texts(prompt="a", n=8, seed=1) != expected
    assert served.texts(prompt="a", n=8, seed=1, max_tokens=5, server_defaults=False) == expected


def test_a_run_answers_to_the_end_and_unsteered_is_its_untrained_model(assets, two_part_run):
    config = {"max_new_tokens": 3, "ban_eos": True}  # As the run was trained, too.
    settings = {"samples": 4, "max_new_tokens": 127, "ban_eos": False}
    with serving(config, checkpoint=str(two_part_run)) as served:
        trained = served.ask(prompt="a", n=4, seed=0)["choices"]
        untrained = served.texts(model="unsteered", prompt="a", n=4, seed=0)
        scores = [
            served.ask(model=name, prompt="ab", echo=True, logprobs=0, max_tokens=0)["choices"][0]
            for name in ("unsteered", "default")
        ]
    assert [each["text"] for each in trained] == Decoder(two_part_run).generate(["a"], **settings)
    assert any(each["finish_reason"] == "stop" and len(each["text"]) > 3 for each in trained)
    assert untrained == Decoder(assets.llama).generate(["a"], **settings)
    base, tuned = (each["logprobs"]["token_logprobs"][1] for each in scores)
    assert base == pytest.approx(own_logprobs([3, 4])[0, 4].item(), abs=1e-5)
    assert base != tuned


def test_answers_that_could_fill_the_window_still_run_side_by_side(assets, monkeypatch):
    def note(self, node, search):
        events.append("began")
        node = yield from decode(self, node, search)
        events.append("ended")
        return node

    decode = Sample.decode
    events = []
    monkeypatch.setattr(Sample, "decode", note)
    monkeypatch.setattr("valuetree.serve.job_settings._EXPECTED_TOKENS", 4)
    only_ends = dict.fromkeys(map(str, range(1, tiny.VOCABULARY)), -100)
    with serving(model=assets.llama, kv_budget_gb=1e-5) as served:  # Less than one whole window.
        served.ask(prompt="a", n=3, logit_bias=only_ends)
    assert events[-6:] == ["began"] * 3 + ["ended"] * 3


@pytest.mark.parametrize("dial", [0, 2, "by name"])
def test_a_request_turns_the_dial(served, decoder, dial):
    [name] = served.client.models.retrieve("default").dials
    dial = {name: 2} if dial == "by name" else dial
    expected = decoder.generate(["a"], strength=3, dial=dial, samples=16)
    assert served.texts(prompt="a", n=16, seed=0, dial=dial) == expected
    assert served.texts(prompt="a", n=16, seed=0) != expected


@pytest.mark.parametrize("name", ["guided", "sample", "mcts", "best-of-n"])
def test_the_kl_is_decodings_and_each_token_has_its_share_as_it_streams(served, decoder, name):
    settings = {"strength": 3} if name == "guided" else SETTINGS[name]
    body = {"model": name, "prompt": "we saw", "seed": 0, "return_kl": True, **settings}
    [row] = decoder.decode(["we saw"], name, kl=True, **settings)
    [whole] = served.ask(**body)["choices"]
    assert (whole["kl"], whole["kl_is_bound"]) == (
        pytest.approx(row["kl"], abs=1e-4),
        row["kl_is_bound"],
    )
    assert len(whole["log_ratios"]) == len(whole["tokens"]) == len(row["token_ids"])
    pieces = [chunk["choices"][0] for chunk in served.chunks(**body)]
    streamed = [each for piece in pieces for each in piece["log_ratios"]]
    assert streamed == pytest.approx(whole["log_ratios"], abs=1e-4)
    assert all(len(piece["log_ratios"]) == len(piece["tokens"]) for piece in pieces)
    assert name == "best-of-n" or len(pieces[-1]["tokens"]) < len(streamed)
    assert "".join(token for piece in pieces for token in piece["tokens"]) == row["completion"]


def test_a_tokens_log_ratio_is_log_q_less_log_p(served):
    body = {"model": "unsteered", "prompt": [5, 6], "max_tokens": 1, "temperature": 0.5}
    [choice] = served.ask(**body, return_kl=True, return_token_ids=True)["choices"]
    p = own_logprobs([5, 6])[-1]
    expected = ((2 * p).log_softmax(0) - p)[choice["token_ids"]]
    assert choice["log_ratios"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_without_a_seed_answers_differ(served):
    first, second = (served.texts(model="unsteered", prompt="a", n=8) for _ in range(2))
    assert first != second


@pytest.mark.parametrize("name", ["unsteered", "guided", "mcts", "best-of-n", "stepwise-value"])
def test_a_temperature_of_zero_leaves_nothing_to_chance(served, name):
    assert len(set(served.texts(model=name, prompt="a", n=4, temperature=0, max_tokens=3))) == 1


def test_a_chat_through_the_openai_client(served, plain):
    parts = [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    body = {"model": "unsteered", "messages": parts, "seed": 0, "max_completion_tokens": 6}
    [row] = plain.decode([CHAT], max_new_tokens=6)
    answer = served.client.chat.completions.create(**body, logprobs=True, top_logprobs=2)
    [choice] = answer.choices
    assert choice.message.content == row["completion"]
    assert answer.usage.completion_tokens == len(choice.logprobs.content) == len(row["token_ids"])
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * len(
        row["token_ids"]
    )

    usage = {"include_usage": True}
    *chunks, last = served.client.chat.completions.create(**body, stream=True, stream_options=usage)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == row["completion"]
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    assert (last.choices, last.usage) == ([], answer.usage)


@pytest.mark.parametrize("name", ["unsteered", "mcts", "block-search", "best-of-n"])
def test_a_stream_adds_up_to_the_whole_answer(served, name):
    body = {"model": name, "prompt": ["a", "we saw"], "n": 2, "seed": 2, "max_tokens": 6}
    body |= {"echo": True, "logprobs": 1, "return_values": True, "stop": ["e", "ab"]}
    pieces = [chunk["choices"][0] for chunk in served.chunks(**body)]
    for whole in served.ask(**body)["choices"]:
        own = [piece for piece in pieces if piece["index"] == whole["index"]]
        assert "".join(piece["text"] for piece in own) == whole["text"]
        reasons = [piece["finish_reason"] for piece in own]
        assert reasons == [None] * (len(own) - 1) + [whole["finish_reason"]]
        values = [value for piece in own for value in piece["values"]]
        assert values == pytest.approx(whole["values"], abs=1e-4)
        for key in ("tokens", "token_logprobs", "text_offset"):
            joined = [each for piece in own for each in piece["logprobs"][key]]
            assert joined == pytest.approx(whole["logprobs"][key], abs=1e-4)


def test_stop_texts_and_finish_reasons(served):
    body = {"model": "unsteered", "prompt": "a", "seed": 0, "ignore_eos": True, "max_tokens": 12}
    answer = served.ask(**body)
    [whole] = answer["choices"]
    assert whole["finish_reason"] == "length"
    assert answer["usage"] == {"prompt_tokens": 1, "completion_tokens": 12, "total_tokens": 13}
    stop = whole["text"][4:6]
    [cut] = served.ask(**body, stop=stop)["choices"]
    assert (cut["text"], cut["finish_reason"]) == (whole["text"].partition(stop)[0], "stop")


def test_logit_bias_bans_tokens(served):
    only_eos = {str(token): -100 for token in range(1, tiny.VOCABULARY)}
    body = {"prompt": "a", "logit_bias": only_eos, "return_token_ids": True}
    [choice] = served.ask(model="unsteered", **body)["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([0], "", "stop")


@pytest.mark.parametrize("backend", ["tree", "stock"])
def test_echoed_scores_are_the_models_own(assets, backend):
    prompts = [tiny.tokenizer()(text).input_ids for text in ("a", "the cat sat", LONG)]
    with serving(model=assets.llama, backend=backend) as served:
        for _ in range(2):  # The second time, the prompts are remembered.
            body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
            answer = served.ask(prompt=prompts, return_token_ids=True, **body)
            for ids, choice in zip(prompts, answer["choices"], strict=True):
                expected = own_logprobs(ids)
                found = choice["logprobs"]
                tokens = [*ids[1:], *choice["token_ids"]]
                own = expected[range(len(ids)), tokens].tolist()
                assert found["token_logprobs"] == pytest.approx([None, *own], abs=1e-4)
                tops = [max(each.values()) for each in found["top_logprobs"][1:]]
                assert tops == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
                assert found["text_offset"] == list(range(len(ids) + 1))


def test_a_length_of_zero_only_scores_the_prompt(served):
    answer = served.ask(prompt="the cat", echo=True, logprobs=0, max_tokens=0)
    [choice] = answer["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("the cat", list("the cat"))
    assert (answer["usage"]["completion_tokens"], choice["finish_reason"]) == (0, "length")
    chunks = served.chunks(prompt="the cat", echo=True, max_tokens=0, return_kl=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "the cat"


def test_alternatives_can_be_named_by_their_ids(served):
    body = {"prompt": [5, 6], "max_tokens": 1, "logprobs": 50, "return_tokens_as_token_ids": True}
    [top] = served.ask(model="guided", temperature=0.5, **body)["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    expected = enumerate(own_logprobs([5, 6])[-1].tolist())
    assert top == pytest.approx({f"token_id:{token}": each for token, each in expected}, abs=1e-4)


@pytest.mark.parametrize("name", ["unsteered", "mcts"])
def test_each_token_has_the_critics_value(served, decoder, name):
    body = {"prompt": "we saw", "max_tokens": 4, "return_token_ids": True, "mix": [2]}
    [choice] = served.ask(model=name, return_values=True, **body)["choices"]
    [expected] = decoder.values(["we saw"], [choice["token_ids"]], mix=[2])
    assert choice["values"] == pytest.approx(expected[1:], abs=1e-4)


@pytest.mark.parametrize("system", ["you are very kind. ", LONG])
def test_a_shared_start_is_read_once_by_every_network(served, decoder, system):
    def read(network):
        return served.metric("valuetree_positions_read_total", network=network, kind="prompt")

    served.ask(prompt=system + "one", seed=0)
    before = {network: read(network) for network in ("policy", "critic", "proxy")}
    texts = served.texts(prompt=system + "again", seed=0, n=4)
    assert {read(network) - count for network, count in before.items()} == {len("again")}
    assert texts == decoder.generate([system + "again"], "guided", strength=3, samples=4)


def test_a_critic_with_another_tokenizer_ranks_and_values_but_does_not_guide(run, tmp_path):
    tokenizer = tiny.byte_level()
    model = tiny.language_model("llama", vocab_size=len(tokenizer), max_position_embeddings=256)
    folder = tiny.save(model, tmp_path, tokenizer)
    expected = Decoder(folder, critic=run).generate(["a"], "best-of-n")
    with serving(model=folder, critic=str(run)) as served:
        assert "guided" not in served.models.by_name
        assert served.client.models.retrieve("best-of-n").max_model_len == 256
        answer = served.ask(model="best-of-n", prompt="a", seed=0, return_values=True, max_tokens=5)
    [choice] = answer["choices"]
    assert [choice["text"]] == expected
    assert len(choice["values"]) == answer["usage"]["completion_tokens"]
