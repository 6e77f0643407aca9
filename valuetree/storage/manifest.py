"""A checkpoint's manifest.json, in every format that was released."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, model_validator

from valuetree.runtime.settings import ChatSettings
from valuetree.storage.ratings import PartRating, Rating

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3


class PartScale(BaseModel):
    """One part of the reward, with its normalisation."""

    name: str
    weight: float
    mean: float
    std: float


class GoalScale(BaseModel):
    """How a goal critic's first head gives a value on the reward's normalised scale."""

    slope: float
    offset: float

    def value(self, logits: "Tensor") -> "Tensor":
        """From the logits of the chance of the goal."""
        return self.offset + self.slope * logits.sigmoid()


class CriticRecord(BaseModel):
    """What a critic predicts, and of which texts. Search reads this, and not the policy's run."""

    parts: list[PartScale]
    """The reward's parts, on whose normalised scale the values are."""
    target: Literal["reward", "goal"] = "reward"
    """With `goal`, the first head gives the logit of the chance that the goal is met."""
    goal: GoalScale | None = None
    includes_kl: bool
    """Whether the first part's values include the KL penalty still to come."""
    kl_coef: float
    """The price of a nat, at the parts' trained weights."""
    gamma: float
    sampling: dict[str, Any] = {}
    """The `temperature`, `top_k`, `top_p` and `strength` of the texts that it was last fitted to.

    It is empty where they are not known.
    """
    max_new_tokens: int
    ban_eos: bool
    chat: ChatSettings
    """The chat settings and stop texts."""
    defaults: dict[str, Any] = {}
    """Decoding settings that suit this critic."""


class Manifest(BaseModel):
    """What a checkpoint holds, and how it was trained."""

    format_version: int = FORMAT_VERSION
    step: int
    base_model: str
    """The whole model under the adapters. A path with a leading dot starts at the checkpoint."""
    reference_model: str
    """What training started from: the base model, or an adapter on it."""
    reward: str
    reward_terms: list[dict[str, Any]] | None = None
    """The reward's parts, to load it by. Formats 1 and 2 have only its name, which is parsed."""
    reward_mean: float
    reward_std: float
    """These two are the first part's."""
    reward_parts: list[PartScale]
    reward_signature: str | None = None
    """Changes with the reward's code or weights."""
    policy_steps: int | None = None
    """Where the policy was frozen, if critic steps have followed."""
    schedule: tuple[int, int, float] | None = None
    """The steps over which a linear schedule falls, and the share of the peak rate at its start."""
    kl_coef: float
    gamma: float
    ban_eos: bool
    max_new_tokens: int
    turn: ChatSettings = ChatSettings()
    critic: CriticRecord | None = None
    """Formats 1 and 2 store none, so opening such a checkpoint derives it."""
    critic_base_model: str | None = None
    """Where the critic's adapter is on another model than the policy's."""
    goal_threshold: float | None = None
    eval_reward: float | None = None
    eval_identity: str | None = None
    eval_parts: list[PartRating] | None = None
    """These three are the policy's `rating`."""
    exported: bool = False
    """An export has its policy and tokenizer at the top, where transformers looks for them."""
    load_in_4bit: bool = False
    device: str | None = None
    dtype: str | None = None
    train_seconds: float = 0
    files: dict[str, int] = {}
    """Each file's size, which shows up a copy that was cut short."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Its reward has one part."""
        if stored.get("format_version") != 1:
            return stored
        only = {
            "name": stored.get("reward"),
            "weight": 1,
            "mean": stored.get("reward_mean"),
            "std": stored.get("reward_std"),
        }
        return stored | {"reward_parts": [only]}

    @property
    def rating(self) -> Rating | None:
        """How the policy did on held-out prompts, if it was evaluated."""
        if self.eval_reward is None:
            return None
        return Rating(self.eval_reward, self.eval_identity, self.eval_parts)

    @property
    def models(self) -> list[str]:
        """The names of the models that the checkpoint needs and does not hold."""
        names = (self.base_model, self.reference_model, self.critic_base_model)
        return [name for name in names if name]

    def rated(self, rating: Rating | None) -> "Manifest":
        """A copy with this rating."""
        reward, identity, parts = rating or (None, None, None)
        fields = {"eval_reward": reward, "eval_identity": identity, "eval_parts": parts}
        return self.model_copy(update=fields)

    def derived_critic(self, by_ppo: bool, settings: Mapping[str, Any]) -> CriticRecord:
        """The record that formats 1 and 2 lack. `settings` are the run's, where they are known.

        The price and the discount stay as stored, so that the critic decodes as it did.
        """
        includes_kl = by_ppo and self.policy_steps is None
        return CriticRecord(
            parts=self.reward_parts,
            includes_kl=includes_kl,
            kl_coef=self.kl_coef,
            gamma=self.gamma,
            sampling=_released_sampling(settings, includes_kl) if settings else {},
            max_new_tokens=self.max_new_tokens,
            ban_eos=self.ban_eos,
            chat=self.turn,
        )


def _released_sampling(settings: Mapping[str, Any], is_ppo_step: bool) -> dict[str, Any]:
    """In those formats, episodes sampled by `guided` had neither a temperature nor a top-p."""
    strength = 0.0 if is_ppo_step else settings.get("critic_strength", 0.0)
    return {
        "temperature": 1.0 if strength else settings.get("temperature", 1.0),
        "top_k": 0 if is_ppo_step else settings.get("critic_top_k", 0),
        "top_p": 1.0 if strength else settings.get("top_p", 1.0),
        "strength": strength,
    }
