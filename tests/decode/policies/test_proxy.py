"""A small trained policy steers another model."""

import json
from collections import Counter

import pytest
import torch
import transformers
import yaml
from peft import AutoPeftModelForCausalLM

import valuetree
from tests.support import decoding, plain, tiny
from tests.support.toy import Toy
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.engine.jobs import Roles
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Proxy
from valuetree.storage.checkpoints import open_checkpoint

IDS = tiny.tokenizer()("we").input_ids


def steered(run, strength, ids=IDS):
    """The definition, from stock forward passes. The vocabulary is under 50 tokens."""
    trained = AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy)
    contrast = plain.logits(trained, ids) - plain.logits(tiny.language_model("gpt2"), ids)
    large = plain.logits(tiny.language_model("llama"), ids)
    return large.log_softmax(0), (large + strength * contrast).log_softmax(0)


def test_samples_and_their_kl_follow_the_definition(run, assets):
    large, expected = steered(run, 2)
    decoder = valuetree.Decoder(assets.llama, proxy=run)
    settings = {"proxy_strength": 2, "max_new_tokens": 1, "samples": 4000, "batch_size": 4000}
    rows = decoder.decode(["we"], "sample", kl=True, **settings)
    counts = Counter(row["token_ids"][0] for row in rows)
    shares = [counts[token] / len(rows) for token in range(tiny.VOCABULARY)]
    assert shares == pytest.approx(expected.exp().tolist(), abs=0.025)
    assert (expected.exp() - large.exp()).abs().max() > 0.06
    nats = float((expected.exp() * (expected - large)).sum())
    assert (rows[0]["kl"], rows[0]["kl_candidates"]) == (pytest.approx(nats, abs=1e-4), 50)


def test_only_the_large_models_likeliest_tokens_are_weighed(run, assets):
    large, expected = steered(run, 50)
    likeliest = large.topk(3).indices
    decoder = valuetree.Decoder(assets.llama, proxy=run)
    [row] = decoder.decode(["we"], "guided", proxy_strength=50, strength=0, branching=3)
    assert row["token_ids"][0] == likeliest[expected[likeliest].argmax()]
    [row] = decoder.decode(["we"], "greedy", proxy_strength=50)
    assert row["token_ids"][0] == expected.argmax()


@pytest.mark.parametrize("method", ["sample", "guided", "mcts", "best-of-n", "block-search"])
def test_every_method_runs_on_top_of_it(run, assets, method):
    decoder = valuetree.Decoder(assets.llama, proxy=run)
    weak, strong = (decoder.decode(tiny.PROMPTS, method, proxy_strength=each) for each in (0, 9))
    assert weak != strong
    assert max(len(row["token_ids"]) for row in strong) == 5


def test_an_adapter_and_an_export_are_proxies_too(run, assets, cli, tmp_path):
    def texts(proxy):
        decoder = valuetree.Decoder(assets.llama, proxy=proxy)
        return decoder.generate(tiny.PROMPTS, "sample", proxy_strength=3, max_new_tokens=5)

    expected = texts(run)
    assert texts(open_checkpoint(run).policy) == expected
    for name, flags in (("export", []), ("merged", ["--merge"])):
        cli("export", "--checkpoint", run, "--output_dir", tmp_path / name, *flags)
        assert texts(tmp_path / name) == expected


def test_the_logits_processor_has_the_proxy(run, assets):
    decoder = valuetree.Decoder(assets.llama, proxy=run)
    processor = decoder.logits_processor(strength=0, proxy_strength=2)
    large, expected = steered(run, 2)
    found = processor(torch.tensor([IDS]), large.float()[None])[0].log_softmax(0)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(assets.llama)
    settings = {"strength": 300, "proxy_strength": 3}
    options = {"logits_processor": [decoder.logits_processor(**settings)], "max_new_tokens": 5}
    written = model.generate(torch.tensor([IDS]), do_sample=False, **options)[0, len(IDS) :]
    assert (
        written.tolist() == decoder.decode(["we"], "guided", top_p=1e-6, **settings)[0]["token_ids"]
    )


def test_a_comparison_shows_the_model_with_and_without_it(run, assets, cli, tmp_path):
    rows = [
        {"name": "plain", "method": "sample", "top_k": 50, "proxy": None, "max_new_tokens": 5},
        {"name": "steered", "method": "guided", "proxy_strength": [1, 3]},
    ]
    config = {
        "methods": rows,
        "metrics": ["goal_rate"],
        "reward": f"classifier:{assets.classifier}:positive",
    }
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({"compare": config}))
    compare = ["compare", "--config", tmp_path / "my.yaml", "--prompts", assets.prompts]
    cli(*compare, "--model", assets.llama, "--proxy", run, "--output_dir", tmp_path)
    nats = [row["kl"] for row in json.loads((tmp_path / "results.json").read_text())["results"]]
    assert 0 == nats[0] < nats[1] < nats[2]


def test_what_cannot_be_a_proxy_is_refused(run, assets, cli):
    decode = ["decode", "--model", assets.llama, "--prompt", "a", "--method"]
    assert "neither a run nor a peft adapter" in cli.fails(
        *decode, "sample", "--proxy", assets.gpt2
    )
    assert "needs --proxy" in cli.fails(*decode, "sample", "--proxy_strength", 2)
    assert "cannot run under --proxy" in cli.fails(*decode, "contrastive-search", "--proxy", run)


@pytest.mark.parametrize("method", [Greedy(), Sample(), Mcts(simulations=3)])
def test_a_token_past_the_fifty_likeliest_is_never_drawn(method):
    contrast = [0.0] * 49 + [50.0] + [500.0] * 30
    rows = {"policy": [-0.01 * token for token in range(80)], "proxy": contrast, "zero": [0.0] * 80}
    base, *small = (LocalPolicy(Toy(lambda _, row=row: row), name) for name, row in rows.items())
    roles = Roles(ProxyPolicy(base, (Proxy(*small),), (Strengths(1.0),)), Toy())
    assert decoding.decode(roles, method, [[1]], 4) == {(0, 0): [49] * 4}
