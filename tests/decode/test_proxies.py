"""An instruction as the proxy, several proxies, and their dials."""

import copy
from collections import Counter

import pytest
import torch
import transformers
import yaml

import valuetree
from tests.support import families, plain, tiny
from valuetree import Decoder
from valuetree.config.proxies import by_name
from valuetree.config.sweeps import plan_comparison
from valuetree.errors import ValuetreeError

TOKENIZER = tiny.tokenizer()
CHAT = [{"role": "user", "content": "we saw"}]


def logprobs(text, kind="llama"):
    if isinstance(text, list):
        text = TOKENIZER.apply_chat_template(text, tokenize=False, add_generation_prompt=True)
    return plain.logits(tiny.language_model(kind), TOKENIZER(text).input_ids).log_softmax(0)


def steered(plain_text, instructed_text, strength):
    """The definition: log q, and the plain model over the same candidates."""
    p, instructed = logprobs(plain_text), logprobs(instructed_text)
    is_out = instructed < instructed.max() - 4
    q = instructed + (strength - 1) * (instructed - p)
    return (each.masked_fill(is_out, -torch.inf).log_softmax(0) for each in (q, p))


def chances(decoder, **settings):
    [row] = decoder.decode(["we saw"], trees=1, max_new_tokens=1, ban_eos=True, **settings)
    return {child["token"]: child for child in row["trees"][0]["children"]}


@pytest.mark.parametrize(
    ("prompt", "instructed"),
    [
        ("we saw", "be brief\nwe saw"),
        (CHAT, [{"role": "system", "content": "be brief"}, *CHAT]),
        (
            [{"role": "system", "content": "help"}, *CHAT],
            [{"role": "system", "content": "help\n\nbe brief"}, *CHAT],
        ),
    ],
)
def test_samples_and_their_kl_follow_the_definition(assets, prompt, instructed):
    q, p = steered(prompt, instructed, 3)
    decoder = Decoder(assets.llama, proxy="prompt:be brief")
    settings = {"max_new_tokens": 1, "samples": 2000, "batch_size": 2000}
    rows = decoder.decode([prompt], proxy_strength=3, kl=True, **settings)
    counts = Counter(row["token_ids"][0] for row in rows)
    assert all(q[token] > -torch.inf for token in counts)
    shares = [counts[token] / len(rows) for token in range(tiny.VOCABULARY)]
    assert shares == pytest.approx(q.exp().tolist(), abs=0.035)
    assert rows[0]["kl"] == pytest.approx(float((q.exp() * (q - p)).nansum()), abs=1e-3)
    assert rows[0]["kl"] > 0.1


def test_a_token_that_the_instructed_reading_finds_implausible_cannot_win(tmp_path):
    model = tiny.language_model("llama")
    model.lm_head.weight.data *= 3
    decoder = Decoder(tiny.save(model, tmp_path), proxy="prompt:be brief")
    prompts = list("abcdefghijklmnop")
    rows = decoder.decode(prompts, "greedy", proxy_strength=1000, max_new_tokens=1)
    uncut = []
    for prompt, row in zip(prompts, rows, strict=True):
        texts = prompt, f"be brief\n{prompt}"
        p, instructed = (plain.logits(model, TOKENIZER(text).input_ids) for text in texts)
        is_out = instructed < instructed.max() - 4
        assert row["token_ids"] == [(instructed - p).masked_fill(is_out, -torch.inf).argmax()]
        uncut.append([(instructed - p).argmax()])
    assert uncut != [row["token_ids"] for row in rows]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_strength_1_is_the_system_prompt_and_each_token_is_read_twice(family, tmp_path):
    model = tiny.save(families.build(family), tmp_path)
    settings = {"max_new_tokens": 9, "ban_eos": True}
    expected = Decoder(model).generate([CHAT], "greedy", system="be brief", **settings)
    decoder = Decoder(model, proxy="prompt:be brief")
    assert decoder.generate([CHAT], "greedy", proxy_strength=1, **settings) == expected
    assert decoder._networks.local_policy("policy").caches["policy"].counters.generated == 16


@pytest.mark.parametrize("method", ["sample", "guided", "mcts", "best-of-n", "block-search"])
def test_every_method_takes_an_instruction_and_dial_0_is_off(run, assets, method):
    decoder = Decoder(assets.llama, proxy="prompt:be brief", critic=run)
    own = {"strength": 0, "branching": 50} if method == "guided" else {}
    without = Decoder(assets.llama, critic=run).decode(tiny.PROMPTS, method, **own)
    assert decoder.decode(tiny.PROMPTS, method, dial=0) == without
    assert decoder.decode(tiny.PROMPTS, method) != without


def test_proxies_add_their_terms_each_with_its_own_critic_and_dial(run, goal_run, assets):
    proxies = {"first": run, "brief": "prompt:be brief", "second": goal_run}
    dials = {"first": 2, "brief": 0.5, "second": 3}
    found = chances(Decoder(assets.llama, proxy=proxies), dial=dials)
    first, second = (
        chances(Decoder(assets.llama, proxy=proxies[name]), dial=dials[name])
        for name in ("first", "second")
    )
    llama = tiny.language_model("llama")
    p, instructed = (
        plain.logits(llama, TOKENIZER(text).input_ids, [tiny.EOS]).log_softmax(0)
        for text in ("we saw", "be brief\nwe saw")
    )
    contrast = instructed - p
    for token, child in found.items():
        expected = {f"second {kind}": nats for kind, nats in second[token]["terms"].items()}
        expected |= first[token]["terms"] | {"brief proxy": float(contrast[token])}
        assert child["terms"] == pytest.approx(expected, abs=1e-3)
    totals = torch.tensor([sum(child["terms"].values()) for child in found.values()])
    expected = (p[list(found)] + totals).softmax(0).tolist()
    assert [child["chance"] for child in found.values()] == pytest.approx(expected, abs=1e-3)


def test_a_proxy_at_0_leaves_the_others_as_they_are_alone(run, goal_run, assets):
    both = Decoder(assets.llama, proxy={"first": run, "second": goal_run})
    settings = {"max_new_tokens": 4, "ban_eos": True}
    for name, alone in (("first", goal_run), ("second", run)):
        expected = Decoder(assets.llama, proxy=alone).generate(tiny.PROMPTS, **settings)
        assert both.generate(tiny.PROMPTS, dial={name: 0}, **settings) == expected


def test_the_command_line_names_them_and_needs_no_method(run, assets, cli, tmp_path):
    decode = ["decode", "--model", assets.llama, "--prompts", assets.prompts]
    named = [f"--proxy=warm={run}", "--proxy=prompt:be brief", "--dial=warm=2", "--dial=prompt=3"]
    assert valuetree.cli.main([*map(str, decode), *named, f"--output={tmp_path}/a.jsonl"]) == 0
    decoder = Decoder(assets.llama, proxy={"warm": run, "prompt": "prompt:be brief"})
    expected = decoder.generate(tiny.PROMPTS, "guided", dial={"warm": 2, "prompt": 3})
    assert [row["completion"] for row in tiny.rows(tmp_path / "a.jsonl")] == expected
    written = [*decode, "--output", tmp_path / "b.jsonl", "--proxy"]
    cli(*written, "prompt:a")
    assert "different instructions" in cli.fails(*written, "prompt:b")


def test_a_comparison_sweeps_the_dial(assets, cli, tmp_path):
    rows = [{"method": "sample", "dial": [0, 0.5, 2]}]
    config = {"methods": rows, "metrics": ["length"], "max_new_tokens": 4, "ban_eos": True}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({"compare": config}))
    flags = ["--config", tmp_path / "my.yaml", "--prompts", assets.prompts, "--model", assets.llama]
    cli("compare", *flags, "--proxy", "prompt:be brief", "--output_dir", tmp_path)
    results = yaml.safe_load((tmp_path / "results.json").read_text())["results"]
    assert 0 == results[0]["kl"] < results[1]["kl"] < results[2]["kl"]


def test_each_proxy_gets_a_name_of_its_own():
    given = ["a/warm", "b/warm", "prompt:x=1", "brief=prompt:y", "prompt:z"]
    assert list(by_name(given)) == ["warm", "warm-2", "prompt", "brief", "prompt-5"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--proxy prompt:", "needs its instruction"),
        ("--proxy prompt:a --dial warm=1", "names no proxy warm"),
        ("--proxy=", "--proxy is empty"),
        ("--proxy warm=", "--proxy is empty"),
        ("--proxy prompt:a --dial=-1", "greater than or equal to 0"),
        ("--proxy prompt:a --dial prompt=-1", "greater than or equal to 0"),
        ("--proxy prompt:a --proxy_strength 1e39", "--proxy_strength '1e39'"),
        ("--proxy prompt:a --server http://127.0.0.1:1", "--server does not give"),
        ("--method sample --dial 2", "--dial needs --proxy"),
        (f"--proxy prompt:{'a' * 125}", "with its instruction"),
        ("", "--method is required"),
    ],
)
def test_mistakes_are_named(assets, cli, flags, message):
    assert message in cli.fails("decode", "--model", assets.gpt2, "--prompt", "a", *flags.split())


@pytest.mark.parametrize("proxy", ["Be brief, and/or kind.", "be brief " * 40])
def test_an_instruction_that_lacks_its_prefix_is_refused_before_any_model_loads(cli, proxy):
    assert "begins with prompt:" in cli.fails(
        "decode", "--model=a/b", "--prompt=a", "--proxy", proxy
    )


def test_an_instruction_may_be_longer_than_a_files_name():
    instruction = "prompt:" + "кратко " * 40
    assert by_name([f"brief={instruction}"]) == {"brief": instruction}
    rows = [{"method": "sample", "proxy": [f"{instruction}and/or {end}" for end in "ab"]}]
    config = {"methods": rows, "model": "a/b", "prompts": "data", "output_dir": "out"}
    first, second = plan_comparison(config, {}).entries
    assert first.name.endswith("кратко and/or a")
    assert first.path != second.path
    assert len(first.path.name.encode()) < 220


def test_a_comparison_takes_several_proxies_and_counts_the_cost_of_each(run, assets, cli, tmp_path):
    proxies = {"first": str(run), "my_second": str(run), "brief": "prompt:be brief"}
    rows = [{"method": "guided"}, {"method": "sample", "proxy": None}]
    config = {"methods": rows, "metrics": ["length"], "proxy": proxies, "dial": {"brief": 2}}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({"compare": config}, sort_keys=False))
    flags = ["--config", tmp_path / "my.yaml", "--prompts", assets.prompts, "--model", assets.llama]
    for _ in range(2):
        said = cli("compare", *flags, "--output_dir", tmp_path).err
    assert said.count("is already finished") == 2
    steered, unsteered = yaml.safe_load((tmp_path / "results.json").read_text())["results"]
    costs = steered["rows_per_token"]
    assert costs["my_second proxy"] == costs["my_second critic"] == costs["proxy"] > 0
    assert steered["kl"] > unsteered["kl"] == 0


def test_a_row_is_refused_a_dial_that_would_turn_nothing():
    rows = [{"method": "guided"}, {"method": "sample"}]
    config = {"methods": rows, "checkpoint": "run", "prompts": "data", "output_dir": "out"}
    assert len(plan_comparison(config, {"dial": 2}).entries) == 2
    rows[1]["dial"] = [1, 2]
    with pytest.raises(ValuetreeError, match="dial needs"):
        plan_comparison(config, {})


def test_a_proxy_may_be_named_from_the_home_folder(run, assets, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    found, expected = (Decoder(assets.llama, proxy=each) for each in (f"a=~/{run.name}", run))
    assert found.generate(tiny.PROMPTS) == expected.generate(tiny.PROMPTS)


def test_beside_a_critic_that_cannot_guide_the_method_is_sample(assets, tmp_path):
    scorer = transformers.AutoModelForSequenceClassification
    critic = tiny.save(tiny.language_model("llama", auto=scorer, num_labels=1), tmp_path)
    decoder = Decoder(assets.llama, proxy="prompt:be brief", critic=critic)
    assert decoder.generate(tiny.PROMPTS) == decoder.generate(tiny.PROMPTS, "sample")


def test_a_token_that_a_further_proxy_lacks_is_refused_while_that_proxy_is_on(run, tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model = tiny.language_model("llama", vocab_size=len(tokenizer))
    decoder = Decoder(tiny.save(model, tmp_path, tokenizer), proxy={"first": run, "second": run})
    with pytest.raises(ValuetreeError, match="the second proxy does not know"):
        decoder.generate(["a<pad>"], "sample", dial={"first": 0})
    assert decoder.generate(["a<pad>"], "sample", dial=0)
