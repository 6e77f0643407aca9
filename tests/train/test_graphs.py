"""On an accelerator, training keeps its runners and their graphs. These are simulated graphs."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support import simgraph, tiny, training
from valuetree.decode.backends.kernels import PLAIN
from valuetree.decode.backends.tree import TreeMode, TreeRunner
from valuetree.train.models import actor_critic, network, placement

SHORT = {"ban_eos": True, "max_new_tokens": 3, "minibatches": 1, "dtype": "bfloat16"}
STEERED = {"critic_steps": 3, "critic_strength": 5, "critic_learning_rate": 0.05}
PROXY = {"proxy_for": "large", "samples_per_prompt": 2}
KINDS = {
    "lora": STEERED | {"gradient_checkpointing": True},
    "all weights": STEERED | {"lora": False},
    "proxy and goal": STEERED | PROXY | {"critic_target": "goal", "goal_threshold": 1},
}


@pytest.fixture
def graphs(monkeypatch):
    """Runners replay graphs and, as on a GPU, neither merge nor pack their weights."""
    cuda = simgraph.SimCuda()
    monkeypatch.setattr(torch, "get_device_module", lambda device: cuda)
    monkeypatch.setattr("valuetree.models.cpu._packable", lambda layer: False)
    monkeypatch.setattr(TreeRunner, "rest", lambda self: None)
    monkeypatch.setattr(network, "has_streams", lambda device: True)
    on = partial(TreeRunner, mode=TreeMode(PLAIN, graphs=True))
    monkeypatch.setattr(placement, "verified", lambda *_: SimpleNamespace(kind=on))
    monkeypatch.setattr(actor_critic, "verified", lambda model, *_, **__: on(model))


def steps(kind, forget):
    """For each stage: what its steps sampled, and the captures of each step."""
    large = tiny.language_model("llama", 1).bfloat16() if "proxy_for" in KINDS[kind] else None
    model = tiny.language_model("llama", num_hidden_layers=1).bfloat16()
    found = []
    for stage in training.stages(model, ["a"], large=large, **SHORT | KINDS[kind]):
        sampled, captures = [], []
        for step in stage.steps:
            if forget:
                stage.models.policy.network._kept = stage.models.critic.network._kept = None
            before = simgraph.counts["captures"]
            episodes = stage.rollout(step)
            captures.append(simgraph.counts["captures"] - before)
            sampled.append([episode.logprobs for episode in episodes])
            stage.update(step, episodes)
        found.append((sampled, captures))
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_kept_graphs_sample_as_new_runners_do_after_each_update(graphs, kind):
    (policy, policy_captures), (critic, critic_captures) = steps(kind, forget=False)
    (new_policy, recaptures), (new_critic, critic_recaptures) = steps(kind, forget=True)
    assert policy == new_policy
    assert critic == new_critic
    assert policy_captures[-1] == 0 < recaptures[-1]
    assert critic_captures[-1] < critic_recaptures[-1]


@pytest.mark.parametrize("wanted", [True, False])
def test_the_setting_for_graphs_reaches_every_model(monkeypatch, wanted):
    asked = []
    verified = placement.verified

    def watched(model, critic, backend, quiet=False, cuda_graphs=None):
        asked.append(cuda_graphs)
        return verified(model, critic, backend, quiet)

    for module in (placement, actor_critic):
        monkeypatch.setattr(module, "verified", watched)
    training.ppo(large=tiny.language_model("llama"), cuda_graphs=wanted, critic_steps=1, **PROXY)
    assert asked == [wanted, wanted]
