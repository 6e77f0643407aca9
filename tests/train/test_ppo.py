"""PPO's arithmetic, and the faults that trainers are known for."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import (
    AutoPeftModelForCausalLM,
    AutoPeftModelForSequenceClassification,
    LoraConfig,
    get_peft_model,
)
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import valuetree
from tests.support import decoding, forks, plain, tiny, training, victim
from tests.support.tiny import QUICK, vowels
from valuetree.rewards.reward import Score
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train import loop, losses
from valuetree.train.models.optimizer import Optimizer, trainable
from valuetree.train.rollouts import Episode
from valuetree.train.tables import flatten


def train(folder, model, reward=vowels, prompts=tiny.PROMPTS, **changes):
    return tiny.rows(
        valuetree.train_ppo(model, prompts, reward, folder, **{**QUICK, **changes})
        / "metrics.jsonl"
    )


def test_gae_by_hand():
    rewards, values, mask = (
        torch.tensor([[1.0, 2.0, 9.0]]),
        torch.tensor([[0.5, 1.0, 9.0]]),
        torch.tensor([[1.0, 1.0, 0.0]]),
    )
    # Deltas: 1 + 0.9 * 1 - 0.5 = 1.4 and 2 - 1 = 1. Monte Carlo returns: 1 + 0.9 * 2 and 2.
    assert losses.gae(rewards, values, mask, 0.9, 0.5)[0].tolist() == pytest.approx(
        [1.4 + 0.45, 1, 0]
    )
    assert losses.returns(rewards, values, mask, 0.9, 1)[0].tolist() == pytest.approx([2.8, 2, 0])


def test_clipping_takes_the_gradient_only_where_the_step_has_gone_far_enough():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss, clipped = losses.clipped_policy_loss(
        logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2
    )
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert clipped.tolist() == (logprobs.grad == 0).tolist() == [True, False, False, True]


def test_log_probabilities_entropy_and_gradient_equal_autograds():
    torch.manual_seed(0)
    logits, tokens, weights = (
        torch.randn(4, 9, requires_grad=True),
        torch.tensor([3, 0, 3, 8]),
        torch.randn(4),
    )
    logprobs, entropy = losses.logprobs_and_entropy(logits, tokens)
    expected = torch.distributions.Categorical(logits=logits)
    torch.testing.assert_close(
        (logprobs, entropy), (expected.log_prob(tokens), expected.entropy().sum())
    )
    torch.testing.assert_close(
        *(
            torch.autograd.grad(each, logits, weights)
            for each in (logprobs, expected.log_prob(tokens))
        )
    )


def test_an_end_token_counts_and_the_padding_after_it_does_not():
    mask, zeros = torch.tensor([[1.0, 1.0, 0.0]]), torch.zeros(1, 3)
    rewards = losses.token_rewards(zeros, zeros, torch.ones(1), mask, 0)
    returns = losses.returns(rewards, torch.rand(1, 3), mask, 1, 1)
    assert returns[0].tolist() == pytest.approx([1, 1, 0])
    assert losses.value_targets(returns, torch.ones(1), mask)[0].tolist() == pytest.approx(
        [1, 1, 1, 0]
    )
    # The end token inside the prompt stays visible.
    stage = training.ppo()
    episode = Episode(0, [5, tiny.EOS, 6], [7, tiny.EOS], "", "", Score(1.0), [])
    expected = plain.logits(stage.models.inputs.model, [5, tiny.EOS, 6]).log_softmax(0)[7]
    assert float(stage.models.reference.logprobs([episode])[0][0]) == pytest.approx(
        float(expected), abs=1e-4
    )


def test_a_token_that_the_policy_likes_more_than_the_reference_does_is_charged():
    logprobs, reference = torch.tensor([[-1.0, -2.0, 0.0]]), torch.tensor([[-3.0, -1.0, 5.0]])
    rewards = losses.token_rewards(
        logprobs, reference, torch.tensor([7.0]), torch.tensor([[1.0, 1.0, 0.0]]), 0.5
    )
    assert rewards[0].tolist() == [-1, 7.5, 0]


def test_the_linear_schedule_starts_at_the_peak_and_ends_one_step_above_zero(
    assets, tmp_path, monkeypatch
):
    rates, step = [], Optimizer.step
    monkeypatch.setattr(
        Optimizer,
        "step",
        lambda self, *rest: (
            rates.append([group["lr"] for group in self.adam.param_groups if group["params"]])
            or step(self, *rest)
        ),
    )
    train(
        tmp_path,
        assets.gpt2,
        steps=4,
        minibatches=1,
        lr_schedule="linear",
        critic_learning_rate=0.02,
    )
    torch.testing.assert_close(
        torch.tensor(rates[::2]),
        torch.tensor([[1], [0.75], [0.5], [0.25]]) * torch.tensor([0.02, 1e-3, 5e-3, 0.01]),
    )


def test_the_policys_ratio_and_the_gradients_norm_are_clipped_as_set():
    assert training.take_step(training.ppo(clip_range=1e-3), 1)["clip_fraction"] > 0.1
    assert training.take_step(training.ppo(clip_range=1e3), 1)["clip_fraction"] == 0
    stage = training.ppo(max_grad_norm=1e-3)
    norms = []
    modules = (
        stage.models.critic.network.model,
        *stage.models.critic.heads,
        stage.models.policy.network.model,
    )
    weights = [weight for module in modules for weight in trainable(module)]
    stage.models.optimizer.adam.step = lambda: norms.append(
        float(
            torch.nn.utils.get_total_norm([each.grad for each in weights if each.grad is not None])
        )
    )
    training.take_step(stage, 1)
    assert norms == pytest.approx([1e-3] * 8, rel=1e-2)


def test_it_learns_and_the_critic_explains_the_returns(assets, tmp_path):
    rows = train(
        tmp_path,
        assets.llama,
        steps=20,
        episodes_per_step=32,
        batch_size=32,
        ban_eos=True,
        head_learning_rate=1e-2,
        kl_coef=0.5,
    )
    assert rows[-1]["reward"] > rows[0]["reward"] + 1.5
    assert rows[-1]["kl"] > 1
    assert max(row["explained_variance"] for row in rows) > 0.15
    assert {"entropy", "clip_fraction", "length", "samples"} <= rows[0].keys()


@pytest.mark.parametrize("lora", [True, False])
def test_a_new_process_and_stock_loaders_get_the_same_numbers(assets, tmp_path, lora):
    stages = []
    with pytest.MonkeyPatch.context() as patch:
        calibrate = loop.calibrate
        patch.setattr(loop, "calibrate", lambda stage: (stages.append(stage), calibrate(stage)))
        train(tmp_path, assets.gpt2, lora=lora)
    episode = Episode(0, [4, 5], [6, 7], "", "", Score(0), [])
    with torch.no_grad():
        logprob = float(stages[0].models.policy.logprobs([episode])[0][-1])
        value = float(stages[0].models.critic.values([episode])[0][-1])
    assert abs(value) > 1e-3
    folder = open_checkpoint(tmp_path).path
    policy = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(
        folder / "policy"
    )
    critic = (
        AutoPeftModelForSequenceClassification if lora else AutoModelForSequenceClassification
    ).from_pretrained(folder / "critic", num_labels=1)
    assert float(plain.logits(policy, [4, 5, 6]).log_softmax(0)[7]) == pytest.approx(
        logprob, abs=1e-4
    )
    assert critic(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(value, abs=1e-4)
    assert forks.status(forks.start(victim.probe, tmp_path)) == 0
    ours = json.loads((tmp_path / "probe.json").read_text())
    assert ours == pytest.approx([logprob, value], abs=1e-4)


def test_the_generation_config_is_ignored(assets, tmp_path):
    shutil.copytree(assets.gpt2, tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "repetition_penalty": 3.0})
    )
    assert (
        train(tmp_path / "a", tmp_path / "model")[0]["samples"]
        == train(tmp_path / "b", assets.gpt2)[0]["samples"]
    )


@pytest.mark.parametrize("ban_eos", [True, False])
def test_at_learning_rate_0_the_ratio_is_1_and_kl_0(ban_eos):
    model = tiny.language_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).train()
    stage = training.ppo(
        model,
        learning_rate=0,
        temperature=0.7,
        episodes_per_step=11,
        minibatches=2,
        batch_size=4,
        ban_eos=ban_eos,
    )
    for step in (1, 2):
        episodes = stage.rollout(step)
        row = stage.update(step, episodes)
        assert (row["ratio"], row["kl"], row["clip_fraction"]) == pytest.approx((1, 0, 0), abs=1e-4)
        sampled = torch.tensor([each for episode in episodes for each in episode.logprobs])
        read = flatten(stage.models.reference.logprobs(episodes), episodes)
        torch.testing.assert_close(sampled, read, atol=1e-4, rtol=0)


def test_the_reference_includes_a_starting_adapter(assets, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(assets.llama)
    get_peft_model(
        base,
        LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"),
    ).save_pretrained(tmp_path / "sft")
    rows = train(tmp_path / "run", tmp_path / "sft")
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert rows[0]["samples"] != train(tmp_path / "plain", assets.llama)[0]["samples"]
    stock = AutoPeftModelForCausalLM.from_pretrained(
        open_checkpoint(tmp_path / "run").path / "policy"
    )
    assert decoding.probe(tmp_path / "run")[0] == pytest.approx(
        float(plain.logits(stock, [4, 5, 6]).log_softmax(0)[7]), abs=1e-4
    )


def test_an_episode_reads_the_same_alone_and_in_a_ragged_batch():
    stage = training.ppo()
    training.take_step(stage, 1)
    episodes = stage.rollout(2)
    for read in (stage.models.critic.values, stage.models.reference.logprobs):
        alone = pad_sequence(
            [read([replace(episode, number=0)])[0] for episode in episodes], batch_first=True
        )
        torch.testing.assert_close(alone, read(episodes), atol=1e-4, rtol=0)


def lengths(completions):
    return [len(text) for text in completions]


@pytest.mark.parametrize("weights", [[1], [2, -0.5]])
def test_advantages_are_whitened_gae_on_the_values_from_before_the_update(monkeypatch, weights):
    reward = dict(zip([vowels, lengths], weights, strict=False))
    stage = training.ppo(
        reward=reward,
        minibatches=1,
        epochs=2,
        kl_coef=0.4,
        gamma=0.9,
        lam=0.7,
        head_learning_rate=0.05,
    )
    used = []
    training.take_step(stage, 1)
    episodes = stage.rollout(2)
    before = stage.models.critic.values(episodes)
    mixed = before @ torch.tensor(weights).abs().float()
    log_ratios = training.log_ratios(stage, episodes)
    expected = []
    for n, episode in enumerate(episodes):
        length = len(episode.tokens)
        rewards = (-0.4 * log_ratios[n, :length]).tolist()
        for weight, raw, part in zip(
            weights, episode.score.parts, stage.environment.scale.parts, strict=True
        ):
            rewards[-1] += weight * (raw - part.mean) / part.std
        values = [*mixed[n, :length].tolist(), 0]
        deltas = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(length)]
        expected += [
            sum(0.63**ahead * delta for ahead, delta in enumerate(deltas[t:]))
            for t in range(length)
        ]
    expected = torch.tensor(expected)
    backward = stage.policy_backward
    monkeypatch.setattr(
        stage, "policy_backward", lambda *given: (used.append(given[1]), backward(*given))[1]
    )
    stage.update(2, episodes)
    whitened = (expected - expected.mean()) / expected.std(correction=0)
    torch.testing.assert_close(flatten(used[0], episodes), whitened, atol=1e-4, rtol=0)
    assert (stage.models.critic.values(episodes)[0] - before[0]).abs().max() > 1e-2


def gradients(**changes):
    stage = training.ppo(tiny.language_model("opt", dropout=0.5), minibatches=1, **changes)
    # LoRA's B and the head start at 0, which would hide most gradients.
    for weight in training.trained_weights(stage):
        weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    stage.models.optimizer.step = lambda groups: [torch.zeros(())]
    training.take_step(stage, 2)
    return [weight.grad for weight in training.trained_weights(stage)]


@pytest.mark.parametrize("lora", [True, False])
def test_checkpointing_and_microbatches_change_no_gradient(lora, monkeypatch):
    expected = gradients(lora=lora, learning_rate=1e-3)
    assert all(gradient.any() for gradient in expected if gradient.dim() == 2)
    calls, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        "valuetree.train.models.trainable.checkpoint",
        lambda *args, **kwargs: (calls.append(1), checkpoint(*args, **kwargs))[1],
    )
    torch.testing.assert_close(
        gradients(lora=lora, learning_rate=1e-3, gradient_checkpointing=True), expected
    )
    assert calls
    torch.testing.assert_close(
        gradients(lora=lora, learning_rate=1e-3, batch_size=3), expected, atol=2e-4, rtol=1e-2
    )


def test_packed_layers_pass_the_same_gradients(monkeypatch):
    fast = gradients()
    monkeypatch.setattr("valuetree.models.cpu._packable", lambda weight: False)
    torch.testing.assert_close(gradients(), fast, atol=2e-4, rtol=1e-2)


def test_three_prompts_and_a_batch_of_eight_make_real_updates():
    stage = training.ppo(prompts=tiny.PROMPTS[:3], batch_size=8)
    before = training.snapshot(stage)
    for step in (1, 2):
        training.take_step(stage, step)
    assert all(
        not torch.equal(stage.models.optimizer.state()[name], weight)
        for name, weight in before.items()
        if "lora" in name
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda n: [float("nan")] * n, "returned nan"),
        (lambda n: [1.0], "1 scores for 8"),
        (lambda n: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_broken_reward_is_named_and_harms_nothing(assets, tmp_path, fault, message):
    calls = []

    def flaky(completions):
        calls.append(1)
        return fault(len(completions)) if len(calls) == 3 else vowels(completions)

    with pytest.raises(valuetree.ValuetreeError, match=f"flaky .*{message}"):
        train(tmp_path / "run", assets.gpt2, flaky, save_steps=1)
    assert open_checkpoint(tmp_path / "run").manifest.step == 1
    train(tmp_path / "run", assets.gpt2, flaky, resume=True)
    train(tmp_path / "unbroken", assets.gpt2)
    torch.testing.assert_close(
        training.weights(tmp_path / "run"), training.weights(tmp_path / "unbroken"), atol=0, rtol=0
    )


def test_a_constant_reward_divides_nothing_by_zero(assets, tmp_path):
    train(tmp_path, assets.gpt2, lambda completions: [3.0] * len(completions))
    assert open_checkpoint(tmp_path).manifest.reward_std == 1
    assert all(weight.isfinite().all() for weight in training.weights(tmp_path).values())


@pytest.mark.parametrize("lora", [True, False])
def test_bf16_keeps_what_learns_in_fp32(lora):
    stage = training.ppo(tiny.language_model("llama").bfloat16(), dtype="bfloat16", lora=lora)
    row = training.take_step(stage, 1)
    assert torch.tensor([*row.pop("held_out_explained_variance"), *row.values()]).isfinite().all()
    assert abs(row["kl"]) < (1e-6 if lora else 0.1)
    assert {weight.dtype for weight in training.trained_weights(stage)} == {torch.float32}
    assert stage.models.policy.logprobs(stage.rollout(1))[0].dtype == torch.float32


def test_four_times_the_rollouts_take_no_more_memory():
    def peak(episodes):
        stage = training.ppo(
            tiny.language_model("gpt2", vocab_size=20_000),
            episodes_per_step=episodes,
            batch_size=2,
            minibatches=2,
            ban_eos=True,
        )
        training.score_by(stage, lengths)
        with torch.profiler.profile(profile_memory=True) as profile:
            training.take_step(stage, 1)
        changes = sorted(
            (event.start_ns(), event.nbytes())
            for event in profile.profiler.kineto_results.events()
            if event.name() == "[memory]"
        )
        return int(torch.tensor([size for _, size in changes]).cumsum(0).max())

    assert 0 < peak(32) < 1.2 * peak(8)


def test_a_reward_that_favours_empty_text_draws_a_warning(assets, tmp_path, capsys):
    rows = train(
        tmp_path,
        assets.gpt2,
        lambda completion_ids: [-len(ids) for ids in completion_ids],
        steps=14,
        episodes_per_step=48,
        batch_size=48,
        kl_coef=0,
        learning_rate=2e-2,
    )
    assert rows[-1]["length"] < rows[0]["length"] / 2
    assert capsys.readouterr().err.count("are empty or repeat themselves") == 1
