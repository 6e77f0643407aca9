"""What a training starts from, loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from valuetree.data.prompts import Prompt
from valuetree.models.critics import CriticModel
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.storage.manifest import CriticRecord


@dataclass(frozen=True)
class TrainingInputs:
    """The models here are frozen. Training learns in copies of them."""

    model: Any
    tokenization: Tokenization
    prompts: Sequence[Prompt]
    reward: WeightedSum
    held_out: Sequence[Prompt] = ()
    second_reward: WeightedSum | None = None
    reference: Any = None
    """What the policy's KL is measured from, if the training goes on from a trained policy."""
    large: Any = None
    """The model that `proxy_for` names."""
    critic: CriticModel | None = None
    """An earlier critic to go on from."""
    critic_record: CriticRecord | None = None
    scale: Scale | None = None
    """That critic's scale, if it still holds. Otherwise the training calibrates one."""
    policy_folder: Path | None = None
    """A copy of the policy, if that came from a checkpoint."""
    kl_coef: float = 0.0
    """The price of a nat under which that policy was trained, which `--kl_term` still charges."""
    names: Mapping[str, Any] = field(default_factory=dict)
    """The manifest's names for the models, under its `MODEL_KEYS`."""
