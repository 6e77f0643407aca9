"""The engine's networks against the models' own forward passes."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import plain, tiny
from valuetree.decode.backends import tree
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.host_passes import CpuPass
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.models.cpu import FrozenLinear
from valuetree.models.inference import for_inference
from valuetree.models.texts import read_packed
from valuetree.runtime.batching import sizes_for

KINDS = ["gpt2", "opt", "llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt_neox"]


def with_sizes(monkeypatch, **changes):
    sizes = sizes_for(torch.device("cpu"))._replace(**changes)
    monkeypatch.setattr("valuetree.decode.backends.tree.sizes_for", lambda device: sizes)


def text_of(node):
    return [*node.prefix.task.ids, *node.tokens]


@pytest.mark.parametrize("kind", KINDS)
def test_any_tree_in_any_order_equals_an_uncached_pass(kind, mode, monkeypatch):
    with_sizes(monkeypatch, prompt_chunk=32)
    model, rng = tiny.language_model(kind), random.Random(0)
    policy = tree.TreeRunner(model, mode=mode)
    # One token, a short prompt, and two that are stored as shared prefixes.
    nodes = [
        Node.root(Task(rng.choices(range(tiny.VOCABULARY), k=length), 30))
        for length in (1, 9, 70, 90)
    ]
    for _ in range(40):
        nodes.append(rng.choice(nodes[-8:]).child(rng.randrange(tiny.VOCABULARY)))
    rng.shuffle(nodes)
    for batch in (nodes[:1], nodes[1:6], nodes[6:], nodes[:3]):
        prefixes = [node.prefix for node in batch]
        expected = torch.stack([plain.logits(model, text_of(node)) for node in batch]).float()
        torch.testing.assert_close(policy.logits(prefixes), expected, atol=1e-4, rtol=0)
    assert policy.description.endswith(", graphs") == mode.graphs


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_adapters_count_and_the_model_is_left_alone(options):
    model = get_peft_model(
        tiny.language_model("llama"), LoraConfig(target_modules="all-linear", **options)
    ).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    before = plain.logits(model, [4, 5, 6])
    runner = verified(model)
    torch.testing.assert_close(
        runner.logits([Node.root(Task([4, 5, 6], 1)).prefix])[0], before.float(), atol=1e-4, rtol=0
    )
    assert torch.equal(plain.logits(model, [4, 5, 6]), before)


def test_a_pass_that_is_cut_in_parts_reads_each_long_prompt_once(monkeypatch):
    model = tiny.language_model("gpt2")
    runner, passes = verified(model), []
    roots = [Node.root(Task([token] * 80, 5)) for token in range(4)]
    nodes = [
        root.child(token) for token in range(7) for root in roots
    ]  # As guesses come: from each search in turn.
    with_sizes(monkeypatch, path_positions=0)
    monkeypatch.setattr(tree, "CpuPass", lambda *given: passes.append(given[-1]) or CpuPass(*given))
    expected = torch.stack([plain.logits(model, text_of(node)) for node in nodes]).float()
    torch.testing.assert_close(
        runner.logits([node.prefix for node in nodes]), expected, atol=1e-4, rtol=0
    )
    assert [len(spans) for spans in passes] == [2, 2]


def test_slots_are_freed_with_the_nodes_that_nothing_reaches():
    runner = verified(tiny.language_model("gpt2"))
    node = Node.root(Task([5] * 80, 5))
    runner.run([node.child(token).child(7).prefix for token in (1, 2, 3)])
    assert runner.pool.positions == 80 + 6
    node = node.child(2)
    assert runner.pool.positions == 80 + 2
    del node
    assert runner.pool.positions == 0


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("rows", [3, 300])
def test_frozen_layers_give_the_plain_outputs_and_gradients(capability, rows, monkeypatch):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("weights are packed on x86 only")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr("valuetree.models.cpu._FEWEST_WEIGHTS", 0)
    plain = tiny.language_model("gpt2").transformer.h[0].mlp.eval().requires_grad_(False)
    fast = for_inference(tiny.language_model("gpt2").requires_grad_(False)).transformer.h[0].mlp
    inputs = torch.randn(
        rows, plain.c_fc.nx, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    assert isinstance(fast.c_fc, FrozenLinear)
    torch.testing.assert_close(fast(inputs.detach()), plain(inputs), atol=1e-4, rtol=1e-4)
    ours, theirs = (
        torch.autograd.grad(each(inputs).square().mean(), inputs)[0] for each in (fast, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_texts_laid_end_to_end_give_each_its_own_states_and_gradients(kind):
    stock, ours, rng = tiny.language_model(kind), tiny.language_model(kind), random.Random(0)
    stock.config._attn_implementation = "eager"
    texts = [rng.choices(range(tiny.VOCABULARY), k=length) for length in (7, 1, 30, 12)]
    embeddings = [model.get_input_embeddings().weight.requires_grad_() for model in (ours, stock)]
    found = read_packed(ours, texts)
    expected = torch.cat(
        [stock.base_model(torch.tensor([text])).last_hidden_state[0] for text in texts]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(*each, weights)[0]
        for each in zip((found, expected), embeddings, strict=True)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_projection_onto_a_large_vocabulary_gives_the_plain_gradient():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 30_001)).requires_grad_(False)
    inputs, weights = torch.randn(2, 3, 8, requires_grad=True), torch.randn(2, 3, 30_001)
    ours, theirs = (
        torch.autograd.grad(each(inputs), inputs, weights)[0]
        for each in (for_inference(plain), plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_half_precision_reads_long_and_short_prompts_in_one_pass(kind):
    model, rng = tiny.language_model(kind), random.Random(0)
    nodes = [
        Node.root(Task(rng.choices(range(tiny.VOCABULARY), k=length), 5)).child(3)
        for length in (90, 4, 70)
    ]
    expected = torch.stack([plain.logits(model, text_of(node)) for node in nodes]).float()
    runner = verified(tiny.language_model(kind).bfloat16())
    errors = (runner.logits([node.prefix for node in nodes]) - expected).norm(
        dim=1
    ) / expected.norm(dim=1)
    assert errors.max() < 0.1
