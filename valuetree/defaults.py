"""What a decoding takes from its runs, where the user has not said."""

from typing import Any, TypeVar

from valuetree.config.settings import GenerationSettings
from valuetree.decode.critics.base import Critic
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.policies.proxy import CANDIDATES
from valuetree.errors import ValuetreeError
from valuetree.loader import ModelLoader
from valuetree.runtime.console import warn
from valuetree.storage.checkpoints import Checkpoint
from valuetree.storage.manifest import CriticRecord

_LENGTH = 20
M = TypeVar("M", bound=Method)


def _record(checkpoint: Checkpoint | None) -> CriticRecord | None:
    return checkpoint.critic_record if checkpoint else None


def generation_defaults(generation: GenerationSettings, loader: ModelLoader) -> GenerationSettings:
    """Chat settings, stop texts and length are those of the policy's run, or the steering one's."""
    trained = _record(loader.checkpoint or loader.proxy_checkpoint)
    record = trained or _record(loader.critic_checkpoint)
    proxy = _record(loader.proxy_checkpoint)
    defaults: dict[str, Any] = {
        **(dict(record.chat) if record else {}),
        "max_new_tokens": record.max_new_tokens if record else _LENGTH,
        "ban_eos": bool(trained and trained.ban_eos),
    }
    if loader.settings.proxy:
        defaults["proxy_strength"] = proxy.defaults.get("proxy_strength", 1.0) if proxy else 1.0
    elif generation.proxy_strength is not None:
        raise ValuetreeError("--proxy_strength needs --proxy")
    unset = {key: value for key, value in defaults.items() if getattr(generation, key) is None}
    return generation.model_copy(update=unset)


def warn_of_length(generation: GenerationSettings, loader: ModelLoader) -> None:
    """A critic's values mean little past the length that it was fitted to."""
    record = _record(loader.critic_checkpoint or loader.checkpoint)
    if record and (generation.max_new_tokens or 0) > record.max_new_tokens:
        warn(
            f"the critic was trained on {record.max_new_tokens} new tokens, so its values for "
            "longer texts are unreliable"
        )


def method_defaults(method: M, loader: ModelLoader) -> M:
    """`guided` takes the settings that were stored with its critic."""
    if not isinstance(method, Guided):
        return method
    record = _record(loader.critic_checkpoint)
    if method.confidence is not None and not (record and record.target == "goal"):
        raise ValuetreeError("--confidence needs a critic that was fitted by --critic_target goal")
    defaults = {"branching": CANDIDATES} if loader.settings.proxy else {}
    defaults |= record.defaults if record else {}
    unset = defaults.keys() & Guided.model_fields.keys() - method.model_fields_set
    given = method.model_dump(exclude_unset=True)
    return type(method).parse(given | {key: defaults[key] for key in unset})


def mix_for(
    method: Method | None, generation: GenerationSettings, loader: ModelLoader, critic: Critic
) -> tuple[float, ...] | None:
    """The weights of the critic's parts, where they are not the trained ones."""
    record = _record(loader.critic_checkpoint)
    stored = record.defaults.get("mix") if record and isinstance(method, Guided) else None
    mix = generation.mix or stored
    if mix is None:
        return None
    parts = len(critic.weights)
    if len(mix) != parts:
        raise ValuetreeError(
            f"--mix has {len(mix)} weights, and this critic's reward has {parts} part(s)"
        )
    return tuple(mix)


def kl_price_and_discount(
    method: Method, mix: tuple[float, ...] | None, loader: ModelLoader
) -> tuple[float, float]:
    """Those of the critic. One that records none, or a reward in its place, has the policy's."""
    policy = _record(loader.checkpoint or loader.proxy_checkpoint)
    critic = _record(loader.critic_checkpoint) if "critic" in method.needs() else None
    record = critic or policy
    if record is None:
        return 0.0, 1.0
    price = record.kl_coef or (policy.kl_coef if policy else 0.0)
    if mix:  # The first part pays for the KL, so the price goes with its weight.
        price *= mix[0] / (abs(critic.parts[0].weight) if critic else 1)
    if "reference" in method.needs() and critic and not critic.includes_kl:
        warn(
            "this critic does not predict the KL still to come, so --kl_term works against what "
            "the policy has learnt: drop it, or use the critic that PPO left"
        )
    return price, record.gamma
