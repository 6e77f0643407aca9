"""A checkpoint's manifest.json."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from valuetree.runtime.settings import ChatSettings
from valuetree.storage.ratings import PartRating, Rating
from valuetree.storage.upgrade import CHECKPOINT_FORMAT

if TYPE_CHECKING:
    from torch import Tensor

MODEL_KEYS = ("base_model", "reference_model", "critic_base_model")
"""The keys that name a model which the checkpoint needs and does not hold."""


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

    format_version: int = CHECKPOINT_FORMAT
    step: int
    base_model: str
    """The whole model under the adapters. A path with a leading dot starts at the checkpoint."""
    reference_model: str
    """What training started from: the base model, or an adapter on it."""
    reward: str
    reward_terms: list[dict[str, Any]] | None = None
    """The reward's parts, to load it by. Without them, its name is parsed."""
    reward_mean: float
    reward_std: float
    """These two are the first part's."""
    reward_parts: list[PartScale]
    reward_signature: str | None = None
    """Changes with the reward's code or weights. Without it, the reward is known by its name."""
    policy_steps: int | None = None
    """Where the policy was frozen, if critic steps have followed."""
    schedule: tuple[int, int, float] | None = None
    """The steps over which a linear schedule falls, and the share of the peak rate at its start."""
    kl_coef: float
    gamma: float
    ban_eos: bool
    max_new_tokens: int
    turn: ChatSettings = ChatSettings()
    critic: CriticRecord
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

    @property
    def rating(self) -> Rating | None:
        """How the policy did on held-out prompts, if it was evaluated."""
        if self.eval_reward is None:
            return None
        return Rating(self.eval_reward, self.eval_identity, self.eval_parts or [])

    @property
    def models(self) -> list[str]:
        """The names of the models that the checkpoint needs and does not hold."""
        return [name for key in MODEL_KEYS if (name := getattr(self, key))]

    def rated(self, rating: Rating | None) -> "Manifest":
        """A copy with this rating."""
        reward, identity, parts = rating or (None, None, None)
        fields = {"eval_reward": reward, "eval_identity": identity, "eval_parts": parts}
        return self.model_copy(update=fields)
