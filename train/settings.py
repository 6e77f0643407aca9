"""The settings of `valuetree train` and `valuetree fit-critic`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from valuetree.decode.methods.guided import Guided
from valuetree.runtime.settings import (
    ChatSettings,
    Count,
    Fraction,
    Loading,
    NonNegative,
    Output,
    Positive,
    PromptSelection,
    Settings,
    Tokens,
)


class _StoredDefaults(Guided):
    mix: list[NonNegative] | None = None
    proxy_strength: NonNegative | None = None


class FitSettings(Settings):
    """What PPO and critic fitting have in common."""

    output_dir: str
    """The run directory. With --checkpoint RUN, fit-critic writes to RUN/refit by default."""
    model: str | None = None
    """The causal language model to start from: a hub name, a folder, or a LoRA adapter."""
    prompts: list[str]
    """Prompt files, data sets as hf:NAME[:CONFIG][@SPLIT], or sets such as demo:train/neutral."""
    reward: str | None = None
    """ask:MODEL:QUESTION, sentiment:positive, classifier:MODEL:LABEL, model:MODEL,
    FILE.py:FUNCTION, or a sum such as 'A - 0.5*B'."""
    steps: Count = 100
    """Rounds of sampling and updating."""
    eval_prompts: str | None = None
    """Held-out prompts, logged under eval/. The checkpoint that does best is kept as RUN/best."""
    eval_steps: Count = 10
    """Steps between evaluations. The last step is always evaluated."""
    goal_threshold: float | None = None
    """For a reward with no classes: a text meets the goal if the first part reaches this."""
    episodes_per_step: Annotated[int, Field(ge=1, le=1_000_000)] = 64
    """Completions sampled a step, over all processes."""
    samples_per_prompt: Count = 1
    """Sibling episodes of each prompt. They count towards --episodes_per_step."""
    minibatches: Count | None = None
    """Updates in one pass over a step's episodes; by default 4, if there are that many episodes."""
    epochs: Count = 1
    """Passes over a step's episodes."""
    batch_size: Count = 16
    """Episodes in one forward pass on one device. It changes only speed and memory."""
    max_new_tokens: Tokens = 20
    """The longest completion. For chats the default is 512, or all that the window has left."""
    ban_eos: bool = False
    """Never end a completion early."""
    temperature: Positive = 1.0
    """Divides the logits of rollouts, policy and reference."""
    calibration_episodes: Annotated[int, Field(ge=2, le=1_000_000)] = 128
    """Episodes of the initial policy that fix the reward's mean and deviation."""
    lora: bool = True
    """Train LoRA adapters; false trains all weights."""
    lora_r: Count = 16
    """LoRA's rank."""
    lora_alpha: Count = 32
    """LoRA's alpha."""
    lora_target_modules: list[str] | None = None
    """Layers to adapt; by default all attention and MLP projections."""
    critic_learning_rate: NonNegative = 5e-4
    """Of the critic's transformer."""
    head_learning_rate: NonNegative = 1e-3
    """Of the critic's head."""
    critic_top_k: Annotated[int, Field(ge=0)] = 0
    """Critic steps sample among this many likeliest tokens; 0 is all, or 50 for a goal critic."""
    critic_strength: NonNegative = 0.0
    """Critic steps sample with `guided` at this strength, so that the critic meets its mistakes."""
    critic_target: Literal["reward", "goal"] = "reward"
    """What critic steps fit. With the chance of the goal, `guided` eases off once that is met."""
    second_reward: str | None = None
    """A probability, such as an ask:. A goal critic learns the lesser of that and its label."""
    proxy_for: str | None = None
    """A larger model with the same tokenizer. Episodes come from it, steered by the policy."""
    proxy_strength: NonNegative | None = None
    """How hard the policy steers the --proxy_for model; by default 1.5. Decoding inherits it."""
    decode_defaults: dict[str, Any] | None = None
    """Settings of `guided`, `mix` or `proxy_strength` for the run to keep as defaults, as JSON."""
    lr_schedule: Literal["constant", "linear"] = "constant"
    """linear lowers all learning rates towards 0 at the last step."""
    max_grad_norm: Positive = 1.0
    """The policy's and the critic's gradients are each clipped to this norm."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    seed: int = 0
    """Fixes the initial weights, the order of prompts and every sample."""
    save_steps: Count = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints to keep."""
    resume: bool = False
    """Continue from the run's latest checkpoint, or start afresh if it has none."""

    loading: Loading = Loading()
    selection: PromptSelection = PromptSelection()
    chat: ChatSettings = ChatSettings()
    output: Output = Output()

    @field_validator("decode_defaults", mode="before")
    @classmethod
    def _known_defaults(cls, value: Any) -> Any:
        defaults = json.loads(value) if isinstance(value, str) else value
        if isinstance(defaults, dict):
            _StoredDefaults.parse(defaults)
        return defaults

    @property
    def steering_strength(self) -> float:
        """`proxy_strength`, or its default."""
        return 1.5 if self.proxy_strength is None else self.proxy_strength

    @property
    def updates(self) -> int:
        """The optimiser's steps in one pass over a step's episodes."""
        return self.minibatches or min(4, self.episodes_per_step)

    @property
    def last_step(self) -> int:
        """Critic steps are numbered on from PPO's."""
        return self.steps + getattr(self, "critic_steps", 0)

    @property
    def policy_run(self) -> str | None:
        """The run whose policy and critic the training starts from, if there is one."""
        return getattr(self, "start_from", None) or getattr(self, "checkpoint", None)

    @property
    def critic_run(self) -> str | None:
        """The run whose critic alone the training starts from, if there is one."""
        return getattr(self, "critic", None)

    @property
    def unused(self) -> dict[str, str]:
        """The settings that were changed and that no stage reads, each with the reason."""
        unused = {}
        if self.proxy_strength is not None and not self.proxy_for:
            unused["proxy_strength"] = "without --proxy_for"
        if self.second_reward and self.critic_target != "goal":
            unused["second_reward"] = "without --critic_target goal"
        return unused

    def _changed(self, *names: str) -> list[str]:
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.updates > self.episodes_per_step:
            raise ValueError(
                f"--minibatches {self.minibatches} needs at least as many --episodes_per_step"
            )
        if self.episodes_per_step % self.samples_per_prompt:
            raise ValueError(
                "--episodes_per_step must be a multiple of "
                f"--samples_per_prompt {self.samples_per_prompt}"
            )
        if self.loading.dtype == "float16":
            raise ValueError("training in float16 overflows: use --dtype bfloat16 or float32")
        if self.resume and self.output.overwrite:
            raise ValueError("--resume keeps a run and --overwrite discards it: choose one")
        return self


class PpoSettings(FitSettings):
    """Train a policy and its critic with PPO."""

    start_from: str | None = None
    """A run whose policy and critic to go on from. KL is still measured from that run's start."""
    critic: str | None = None
    """A run whose critic to start from. It needs the same reward, and may be on a smaller model."""
    learning_rate: NonNegative = 3e-4
    """Of the policy. Full fine-tuning wants about 1e-5, for the critic too."""
    kl_coef: NonNegative = 0.05
    """Beta, the fixed price of log p - log p_ref on each token."""
    gamma: Fraction = 1.0
    """The discount."""
    lam: Fraction = 0.95
    """GAE's lambda, for advantages."""
    value_lam: Fraction = 1.0
    """Lambda for the critic's targets; 1 gives Monte Carlo returns."""
    clip_range: Positive = 0.2
    """PPO's clipping of the probability ratio."""
    critic_steps: Annotated[int, Field(ge=0)] = 0
    """Further steps that fit the critic alone, with the policy frozen and a new schedule."""

    @model_validator(mode="after")
    def _has_what_its_stages_need(self) -> Self:
        if self.start_from and self.model:
            raise ValueError("give either --start_from RUN or --model ID")
        if self.proxy_for and (self.samples_per_prompt < 2 or not self.critic_steps):
            raise ValueError(
                "--proxy_for compares sibling episodes, and then fits the critic: it needs "
                "--samples_per_prompt 2 or more, and --critic_steps"
            )
        return self

    @property
    def unused(self) -> dict[str, str]:
        """PPO's own steps sample from the policy as it is, and a proxy's need no critic."""
        unused = super().unused
        if not self.critic_steps:
            changed = self._changed("critic_top_k", "critic_strength", "critic_target")
            unused |= dict.fromkeys(changed, "without --critic_steps")
        if self.proxy_for:
            changed = self._changed("gamma", "lam", "value_lam", "temperature")
            unused |= dict.fromkeys(changed, "in the policy's steps with --proxy_for")
        return unused


class CriticSettings(FitSettings):
    """Fit a critic to a frozen policy: a run's, whose critic it goes on from, or any model."""

    checkpoint: str | None = None
    """A run directory, or one of its checkpoints."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that together hold this probability, as search does."""

    @model_validator(mode="after")
    def _one_filter(self) -> Self:
        if self.critic_target == "goal" and self.top_p < 1:
            raise ValueError("--critic_target goal samples among --critic_top_k: drop --top_p")
        return self


# These may differ on a resume: they change where a run ends or how fast, but not the steps so far.
FREE_ON_RESUME = {
    *("output_dir", "resume", "save_steps", "keep_checkpoints"),
    *("steps", "critic_steps", "eval_prompts", "eval_steps", "goal_threshold"),
    *("decode_defaults", "critic_target"),
    *("batch_size", "gradient_checkpointing", "device", "backend", "cuda_graphs"),
    *("trust_remote_code", "revision"),
    *Output.model_fields,
    # The prompts themselves are compared in place of the rest.
    "prompts",
    *PromptSelection.model_fields,
    *ChatSettings.model_fields.keys() - {"stop"},
}
