"""One conformance suite for both back ends: on a few families, or by `make test-families` all."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import valuetree
from tests.support import decoding, families, plain, tiny, training
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.stock import MODES, StockRunner
from valuetree.decode.backends.tree import TreeRunner
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.models.critics import CriticModel
from valuetree.models.texts import read_packed, read_padded
from valuetree.runtime.processes import World
from valuetree.train.models.placement import Placement
from valuetree.train.settings import PpoSettings

FEW = ["gemma2", "bloom", "phi3 longrope", "qwen3_5", "mamba2"]
FAMILIES = list(families.ALL) if os.environ.get("FAMILIES") == "all" else FEW
PAIRS = [
    (family, backend)
    for family in FAMILIES
    for backend in ("tree", "stock")[family in families.STOCK :]
]
METHODS = [
    "greedy",
    "sample",
    "best-of-n",
    "stepwise-value",
    "mcts",
    "guided",
    "block-search",
    "vote",
    "contrastive-decoding",
    "contrastive-search",
]


@pytest.fixture(autouse=True)
def packed_like_real_models(monkeypatch):
    monkeypatch.setattr("valuetree.models.cpu._FEWEST_WEIGHTS", 0)


def text_of(node):
    return [*node.prefix.task.ids, *node.prefix.tokens()]


def random_tree(rng):
    """From one token, short prompts, and two that are stored as shared prefixes."""
    nodes = [
        Node.root(Task(rng.choices(range(tiny.VOCABULARY), k=length), 30))
        for length in (1, 9, 70, 90, 10)
    ]
    for _ in range(40):
        nodes.append(rng.choice(nodes[-9:]).child(rng.randrange(tiny.VOCABULARY)))
    return nodes


def assert_equals_uncached(policy, model, nodes):
    expected = torch.stack([plain.logits(model, text_of(node)) for node in nodes]).float()
    torch.testing.assert_close(
        policy.logits([node.prefix for node in nodes]), expected, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("family", "backend"), PAIRS)
def test_any_tree_in_any_order_equals_an_uncached_pass(family, backend):
    model, rng = families.build(family), random.Random(0)
    policy = verified(model, backend=backend)
    assert backend == "tree" or policy.mode.cache
    head = torch.nn.Linear(len(plain.states(model, [0])[0]), 1).requires_grad_(False)
    critic, nodes = verified(model, CriticModel(model, head), backend), random_tree(rng)
    states = [plain.states(model, text_of(node)) for node in nodes]
    expected = torch.cat([head(each[-1]) for each in states])
    found = LocalCritic(critic).values([node.prefix for node in nodes])[:, 0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    if family not in (
        "phi3 longrope",
        "qwen4_text",
    ):  # Their own states of earlier tokens change with the length.
        expected = torch.stack(
            [F.cosine_similarity(each[-1:], each[:-1]).max() for each in states[1:]]
        )
        torch.testing.assert_close(
            critic.likeness([node.prefix for node in nodes[1:]]), expected, atol=2e-4, rtol=0
        )
    rng.shuffle(nodes)
    for batch in (nodes[:1], nodes[1:6], nodes[6:], nodes[:3]):
        assert_equals_uncached(policy, model, batch)
    del nodes, batch
    assert policy.bytes_held == critic.bytes_held == 0


@pytest.mark.parametrize(("family", "backend"), PAIRS)
def test_training_reads_each_text_as_decoding_does(family, backend):
    model, rng = families.build(family), random.Random(0)
    texts = [rng.choices(range(tiny.VOCABULARY), k=length) for length in (7, 1, 16)]
    expected = torch.stack(
        [plain.states(model, text[:end])[-1] for text in texts for end in range(1, len(text) + 1)]
    )
    found = (read_packed if backend == "tree" else read_padded)(model, texts)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_packs_the_texts_of_the_families_that_take_our_attention(family):
    settings = PpoSettings.parse({"output_dir": "unused", "prompts": "unused"})
    placement = Placement(families.build(family), settings, World(), {})
    assert placement.read is (read_padded if family in families.STOCK else read_packed)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_fits_a_critic_and_decodes_with_every_method(family, assets, tmp_path, capsys):
    model = tiny.save(families.build(family), tmp_path / "model")
    run = valuetree.train_ppo(model, tiny.PROMPTS, tiny.vowels, tmp_path / "run", **tiny.QUICK)
    assert capsys.readouterr().err.count("stock back end") == (family in families.STOCK)
    first, second = tiny.rows(run / "metrics.jsonl")
    assert abs(first["kl"]) < 1e-3 < abs(second["kl"])
    adapters = {
        name: weight
        for name, weight in training.weights(run).items()
        if name.endswith("lora_B.default.weight")
    }
    assert not [
        name for name, weight in adapters.items() if not weight.any() and "indexer" not in name
    ]
    refit = valuetree.fit_critic(
        run, tiny.PROMPTS, tiny.vowels, steps=1, episodes_per_step=4, calibration_episodes=4
    )
    decoder = valuetree.Decoder(refit, amateur=assets.amateur)
    for method in METHODS:
        together = decoder.decode(tiny.PROMPTS[:3], method, max_new_tokens=3)
        assert together == decoder.decode(
            tiny.PROMPTS[:3], method, max_new_tokens=3, batch_size=1
        ), method


@pytest.mark.parametrize("family", FAMILIES if len(FAMILIES) > len(FEW) else ["qwen3_5"])
def test_it_trains_all_its_weights_in_bf16_with_checkpointing(family, tmp_path):
    model = tiny.save(families.build(family), tmp_path / "model")
    settings = tiny.QUICK | {
        "lora": False,
        "dtype": "bfloat16",
        "gradient_checkpointing": True,
        "steps": 1,
    }
    run = valuetree.train_ppo(model, tiny.PROMPTS, tiny.vowels, tmp_path / "run", **settings)
    assert abs(decoding.probe(run)[1]) > 0


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_slower_modes_are_right_too(mode):
    model = families.build("lfm2")
    assert_equals_uncached(StockRunner(model, None, mode), model, random_tree(random.Random(0)))


def test_a_recurrent_model_reads_each_token_once_and_keeps_few_states():
    runner, node = verified(families.build("lfm2")), Node.root(Task([5, 6, 7], 50))
    for _ in range(40):
        runner.run([node.prefix])
        node = node.child(4)
    assert (runner.counters.prefill, runner.counters.generated) == (3, 39)
    assert runner.bytes_held == 42 * runner.position_bytes + runner.fork_bytes


def test_either_back_end_can_be_forced_and_a_model_that_is_not_causal_is_refused(run, assets):
    rows = [
        valuetree.Decoder(run, backend=each).decode(tiny.PROMPTS, "mcts")
        for each in ("tree", "stock")
    ]
    assert rows[0] == rows[1]
    assert isinstance(verified(families.build("gemma3")), TreeRunner)
    with pytest.raises(valuetree.ValuetreeError, match=r"tree back end cannot run .*\(bloom\)"):
        verified(families.build("bloom"), backend="tree")
    with pytest.raises(valuetree.ValuetreeError, match="not causal"):
        verified(tiny.language_model("bert", intermediate_size=24))
