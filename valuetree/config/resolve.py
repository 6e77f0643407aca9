"""The one place where a decoding's settings are decided. Nothing here imports torch.

A flag beats the config, which beats what the runs have stored, which beats a field's default.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from valuetree.config.layers import complete, layered
from valuetree.config.runs import Runs, has_token_head, open_runs
from valuetree.config.settings import GenerationSettings, ModelSettings, method_only_keys
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.draw_rule import CANDIDATES, CONFIDENCE, Strengths
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import build_method, method_class, method_keys
from valuetree.errors import ValuetreeError, suggest
from valuetree.runtime.settings import MAX_GENERATIONS, Settings, usual_length
from valuetree.storage.checkpoints import Checkpoint, is_run
from valuetree.storage.manifest import CriticRecord

S = TypeVar("S", bound=Settings)
_INSTRUCTION_STRENGTH = 2.0


@dataclass(frozen=True)
class Decoding:
    """All that decides how texts are written."""

    method: Method
    generation: GenerationSettings
    runs: Runs
    asked: Mapping[str, Any]
    """The flags over the config, as they were given."""
    has_usual_length: bool
    """Whether nobody has set the length, so that it follows from the kind of prompt."""
    mix: tuple[float, ...] | None
    """`generation.mix`, if the method asks a critic."""
    kl_coef: float
    gamma: float
    """These two are the price of a nat and the discount, for a search."""
    strengths: Mapping[str, Strengths]
    """Of each proxy. These, and those of `method` and `mix`, have been multiplied by the dials."""
    off: frozenset[str]
    """The proxies that are turned off."""

    @property
    def dials(self) -> dict[str, float]:
        """By the name of each proxy. That of `guided` with no proxy has the name ""."""
        if self.strengths or not isinstance(self.method, Guided):
            return _dials(self.generation, self.runs)
        dial = self.generation.dial
        return {"": dial if isinstance(dial, float) else 1.0}

    def with_flags(self, flags: Mapping[str, Any]) -> "Decoding":
        """With these over all that was asked, as for one request to a server."""
        return resolve(flags, self.asked, self.runs)

    def on(self, runs: Runs) -> "Decoding":
        """With the defaults of these runs, of which training may have saved newer checkpoints."""
        return self if runs is self.runs else resolve({}, self.asked, runs)

    def for_prompts(self, prompts: Sequence[Prompt]) -> "Decoding":
        """With the usual length filled in. A job past the stated limit is refused."""
        samples = self.generation.samples
        if len(prompts) * samples > MAX_GENERATIONS:
            raise ValuetreeError(
                f"{len(prompts):,} prompts times {samples:,} samples is past the limit of "
                f"{MAX_GENERATIONS:,}"
            )
        if not self.has_usual_length:
            return self
        chats = as_chats(prompts, self.generation)
        length = usual_length([chat.content for chat in chats], self.generation.ban_eos)
        generation = self.generation.model_copy(update={"max_new_tokens": length})
        return replace(self, generation=generation)

    def flat(self) -> dict[str, Any]:
        """The values by their flags' names, as --verbose prints them and a file stores them."""
        general = self.runs.models.flat() | self.generation.flat() | {"mix": self.mix}
        used = {name: each.proxy for name, each in self.strengths.items()}
        general["proxy_strength"] = used if len(used) > 1 else next(iter(used.values()), None)
        return general | {"method": self.asked["method"]} | self.method.model_dump(mode="json")


def resolve(flags: Mapping[str, Any], config: Mapping[str, Any], runs: Runs) -> Decoding:
    """`flags` and `config` hold a `method`, its settings, and those of `GenerationSettings`.

    A method's field wins over a general setting of the same name.
    """
    asked = {**config, **flags}
    if isinstance(flags.get("dial"), dict) and config.get("dial") is not None:
        earlier = config["dial"]  # The proxies that a flag does not name keep their dials.
        kept = earlier if isinstance(earlier, dict) else dict.fromkeys(runs.models.proxies, earlier)
        asked["dial"] = kept | flags["dial"]
    if not asked.get("method"):
        asked["method"] = _default_method(runs)
        for_others = method_only_keys() - method_class(asked["method"]).options().keys()
        asked = {key: asked[key] for key in asked if key in flags or key not in for_others}
    kind = method_class(asked["method"])
    general_keys = GenerationSettings.options().keys() - kind.options().keys()
    Settings.refuse_unknown(asked, {"method", *general_keys, *kind.options(), *method_keys()})
    general = {key: asked[key] for key in asked if key in general_keys}
    own = {key: asked[key] for key in asked if key not in general_keys and key != "method"}

    generation = GenerationSettings.parse(_over(_general_defaults(runs), general))
    method = build_method(asked["method"], _over(_method_defaults(kind, runs), own))
    mix = generation.mix if "critic" in method.needs() else None
    _check_against_runs(method, generation, mix, runs)
    if flags.get("dial") is not None and not runs.models.proxy and not isinstance(method, Guided):
        raise ValuetreeError("--dial needs --proxy, or --method guided")

    dials = _dials(generation, runs)
    guided = own if isinstance(method, Guided) else {}
    strengths = {
        name: _strengths(name, dial, generation, guided, runs) for name, dial in dials.items()
    }
    off = {name for name in runs.models.instructions if not strengths[name].proxy}
    off |= {name for name, dial in dials.items() if not dial}
    if isinstance(method, Guided):
        for_all = (
            1.0 if generation.dial is None or isinstance(generation.dial, dict) else generation.dial
        )
        dial = dials[runs.lead] if runs.lead else for_all
        method = method.model_copy(update={"strength": dial * method.strength})
        mix = _dialled_mix(_record(runs.critic, runs), mix, dial)
    price, discount = _price_and_discount(method, mix, runs)
    has_usual_length = generation.max_new_tokens is None
    return Decoding(
        method,
        generation,
        runs,
        asked,
        has_usual_length,
        mix,
        price,
        discount,
        strengths,
        frozenset(off),
    )


def resolve_command(
    command: type[S],
    flags: Mapping[str, Any],
    config: Mapping[str, Any],
    runs_of: Callable[[ModelSettings], Runs] = open_runs,
) -> tuple[S, Decoding]:
    """A command's own settings, which have its `models`, and its decoding."""
    values = complete(layered(config, flags))
    method_fields = method_class(values["method"]).options() if values.get("method") else {}
    own_keys = command.options().keys() - method_fields.keys()
    own = {key: value for key, value in values.items() if key in own_keys}
    names_a_policy = any(own.get(key) for key in ("checkpoint", "model", "server"))
    if own.get("critic") and not names_a_policy and is_run(Path(own["critic"])):
        own["checkpoint"] = own["critic"]  # A critic's run knows the model that it was fitted to.
    settings: Any = command.parse(own)

    def others(layer: Mapping[str, Any]) -> dict[str, Any]:
        return {key: layer[key] for key in layer if key == "method" or key not in own_keys}

    decoding = resolve(others(flags), others(config), runs_of(settings.models))
    if "method" in own_keys and not own.get("method"):
        settings = command.parse(own | {"method": decoding.asked["method"]})
    return settings, decoding


def check_mix(mix: Sequence[float] | None, parts: int) -> None:
    """A mix has one weight for each part of the critic's reward."""
    if mix and len(mix) != parts:
        raise ValuetreeError(
            f"--mix has {len(mix)} weights, and this critic's reward has {parts} part(s)"
        )


def _over(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A value of None asks for the default."""
    return {**given, **{key: defaults[key] for key in defaults if given.get(key) is None}}


def _record(run: Checkpoint | None, runs: Runs) -> CriticRecord | None:
    return run.manifest.critic if run and runs.are_known else None


def _default_method(runs: Runs) -> str:
    can_guide = runs.critic and not runs.lacks_token_head
    return "guided" if runs.models.proxy and can_guide else "sample"


def _general_defaults(runs: Runs) -> dict[str, Any]:
    """Chat settings, stop texts and length are those of the trained run, or else the critic's."""
    trained = _record(runs.trained, runs)
    critic = _record(runs.critic, runs)
    defaults: dict[str, Any] = {"ban_eos": bool(trained and trained.ban_eos)}
    if record := trained or critic:
        defaults |= {**dict(record.chat), "max_new_tokens": record.max_new_tokens}
    return defaults


def _method_defaults(kind: type[Method], runs: Runs) -> dict[str, Any]:
    """`guided` takes the settings that were stored with its critic."""
    if not issubclass(kind, Guided):
        return {}
    defaults = {"branching": CANDIDATES} if runs.models.proxy else {}
    if critic := _record(runs.critic, runs):
        defaults |= {key: critic.defaults[key] for key in critic.defaults.keys() & Guided.options()}
    return defaults


def _dials(generation: GenerationSettings, runs: Runs) -> dict[str, float]:
    """Of each proxy."""
    names = runs.models.proxies
    dial = 1.0 if generation.dial is None else generation.dial
    if not isinstance(dial, dict):
        return dict.fromkeys(names, dial)
    for name in dial.keys() - names.keys():
        known = f"the proxies are {', '.join(names)}" if names else "there is no --proxy"
        raise ValuetreeError(
            f"--dial names no proxy {name:.80}{suggest(name[:80], names)}; {known}"
        )
    return {name: dial.get(name, 1.0) for name in names}


def _strengths(
    name: str, dial: float, generation: GenerationSettings, asked: Mapping[str, Any], runs: Runs
) -> Strengths:
    """A proxy's default strengths, or those that were asked for, times its dial."""
    run = runs.proxies.get(name)
    record = _record(run, runs)
    stored = record.defaults if record else {}
    strength = generation.proxy_strength
    if strength is None:
        is_instruction = name in runs.models.instructions
        strength = _INSTRUCTION_STRENGTH if is_instruction else stored.get("proxy_strength", 1.0)
    if name == runs.lead or not (run and record and has_token_head(run)):
        return Strengths(dial * strength)
    keys = ("strength", "confidence")
    given = {key: asked[key] for key in keys if key in asked}
    own = Guided.parse(_over({key: stored[key] for key in keys if key in stored}, given))
    mix = _dialled_mix(record, None, dial)
    return Strengths(dial * strength, dial * own.strength, own.confidence or CONFIDENCE, mix)


def _dialled_mix(
    critic: CriticRecord | None, asked: tuple[float, ...] | None, dial: float
) -> tuple[float, ...] | None:
    """With a goal critic, `strength` is the goal's alone, so the dial turns the other parts too."""
    mix = asked or (critic and critic.defaults.get("mix"))
    if critic is None or critic.target != "goal" or dial == 1:
        return tuple(mix) if mix else None
    first, *others = mix or [abs(part.weight) for part in critic.parts]
    return first, *(dial * weight for weight in others)


def _check_against_runs(
    method: Method, generation: GenerationSettings, mix: Sequence[float] | None, runs: Runs
) -> None:
    if generation.proxy_strength is not None and not runs.models.proxy:
        raise ValuetreeError("--proxy_strength needs --proxy")
    critic = _record(runs.critic, runs)
    if critic:
        check_mix(mix, len(critic.parts))
    eases_off = isinstance(method, Guided) and method.confidence is not None
    if eases_off and runs.are_known and not (critic and critic.target == "goal"):
        raise ValuetreeError("--confidence needs a critic that was fitted by --critic_target goal")


def _price_and_discount(
    method: Method, mix: Sequence[float] | None, runs: Runs
) -> tuple[float, float]:
    """Those of the critic. One that records none, or a reward in its place, has the policy's."""
    policy = _record(runs.trained, runs)
    critic = _record(runs.critic, runs) if "critic" in method.needs() else None
    record = critic or policy
    if record is None:
        return 0.0, 1.0
    price = record.kl_coef or (policy.kl_coef if policy else 0.0)
    if mix:  # The first part pays for the KL, so the price goes with its weight.
        price *= mix[0] / (abs(critic.parts[0].weight) if critic else 1)
    return price, record.gamma
