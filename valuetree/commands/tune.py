"""`valuetree tune`: try a few dials on the user's prompts, and write the gentlest that does."""

from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from valuetree.commands import Values
from valuetree.commands.tune_search import Aim, Trial, choose, search
from valuetree.config.commands import TuneSettings
from valuetree.config.layers import values_for
from valuetree.config.resolve import Decoding, resolve_command
from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt, as_text, read_prompts
from valuetree.errors import ValuetreeError
from valuetree.metrics.settings import Scoring
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.specs import Spec
from valuetree.runtime.console import printable, say, warn
from valuetree.runtime.files import refuse_existing, write_atomically
from valuetree.runtime.settings import show_settings
from valuetree.storage.generations import GenerationColumns, as_generations
from valuetree.storage.manifest import Manifest

if TYPE_CHECKING:
    from valuetree.plan import Row

_PROMPTS = 128
_SAMPLES_SHOWN = 3
Dial = float | dict[str, float]


class Checked(NamedTuple):
    """A tuning's inputs."""

    settings: TuneSettings
    decoding: Decoding
    prompts: list[Prompt]
    reward: Spec
    goal_threshold: float | None


def check(config: Values, flags: Values) -> Checked:
    """The method is `guided` if there is a critic, and sampling under a proxy that has none."""
    defaults = {"method": "guided", "limit": _PROMPTS}
    settings, decoding = resolve_command(TuneSettings, flags, defaults | values_for("tune", config))
    runs = decoding.runs
    if not runs.has_critic:
        decoding = decoding.with_flags({"method": "sample"})
    runs.check(decoding.method)
    output = Path(settings.output)
    if output.resolve() == Path(settings.prompts).resolve():
        raise ValuetreeError("--output is the prompt file: choose another")
    refuse_existing([output], settings.overwrite)

    threshold = settings.goal_threshold
    if (
        threshold is None
        and runs.critic
        and _is_trained_on(runs.critic.manifest, runs.models.reward)
    ):
        threshold = runs.critic.manifest.goal_threshold
    prompts = read_prompts(settings.prompts, settings.selection)
    return Checked(settings, decoding, prompts, runs.reward(runs.critic), threshold)


def _is_trained_on(manifest: Manifest, reward: str | None) -> bool:
    """Whether the reward's goal, which is its first part, is the run's."""
    if reward is None:
        return True
    return parse_spec(reward)[0].without_folders().name == manifest.reward_parts[0].name


def run(checked: Checked) -> None:
    """Print each trial, and write the config of the one that is chosen."""
    settings = checked.settings
    show_settings(settings, but=ModelSettings.options())
    tuner = _Tuner(checked)
    aim = Aim(settings.target_rate, settings.kl_budget)
    chosen = choose(aim, search(aim, tuner.attempt))
    figures = f"{chosen.rate:.0f}% met the goal at {chosen.kl:.1f} nats"
    heading = f"# From valuetree tune: on {len(checked.prompts)} prompts, {figures}.\n"
    config = yaml.safe_dump({"decode": tuner.config(chosen.level)}, sort_keys=False)
    output = Path(settings.output)
    if output.exists() and not settings.overwrite:
        numbered = (output.with_stem(f"{output.stem}-{number}") for number in count(2))
        output = next(path for path in numbered if not path.exists())
        warn(f"{settings.output} has appeared since the tuning began, and is left as it is")
    write_atomically(output, [heading, config])
    print(f"chose {_named(tuner.dial(chosen.level))}: {figures}")
    say(f"wrote {output}; use it with valuetree decode --config {output}")


class _Tuner:
    """Decodes and scores the prompts at any level, always from one seed."""

    def __init__(self, checked: Checked) -> None:
        from valuetree.load import Models
        from valuetree.metrics.evaluator import Evaluator

        self._checked = checked
        settings = checked.settings
        self._models = Models(settings.models)
        self._decoding = checked.decoding.on(self._models.runs)
        scoring = Scoring(
            metrics=["goal_rate", "coherence"],
            goal_threshold=checked.goal_threshold,
            coherence_model=settings.coherence_model,
            device=settings.models.device,
            trust_remote_code=settings.models.trust_remote_code,
        )
        self._evaluator = Evaluator(scoring)

    def dial(self, level: float) -> Dial:
        """The level, times any dial that was given."""
        given = self._decoding.generation.dial
        if not isinstance(given, dict):
            return round(level * (1 if given is None else given), 4)
        return {name: round(level * given.get(name, 1), 4) for name in self._decoding.strengths}

    def attempt(self, level: float) -> Trial:
        """Try one level, and print what it gave."""
        from valuetree.plan import plan_decoding
        from valuetree.runtime.processes import World

        checked = self._checked
        dial = self.dial(level)
        decoding = self._decoding.with_flags({"dial": dial, "kl": True, "trees": 0})
        plan = plan_decoding(self._models, decoding, checked.prompts)
        if not plan.settings.measures_kl:
            raise ValuetreeError("tune measures KL, so it needs a server that gives token ids")
        rows = plan.all_rows(World(alone=True), _named(dial))
        generations = as_generations(rows, GenerationColumns())
        summary = self._evaluator.evaluate(generations, checked.reward).summary
        _print_trial(dial, summary, rows[:: decoding.generation.samples])
        return Trial(level, summary["goal_rate"], summary["kl"])

    def config(self, level: float) -> dict[str, Any]:
        """All that the user set, with local models named so that it works from any folder."""
        from valuetree.models.loading import absolute

        settings = self._checked.settings
        models = settings.models.model_dump(exclude_defaults=True, exclude={"reward", "device"})
        for key in models.keys() & {"checkpoint", "model", "critic"}:
            models[key] = absolute(models[key])
        if proxies := settings.models.proxies:
            models["proxy"] = {name: absolute(proxy) for name, proxy in proxies.items()}
        decoding = self._decoding.with_flags({"dial": 1})
        values = decoding.method.model_dump(mode="json")
        values |= decoding.generation.model_dump(mode="json")
        asked = {key: values[key] for key in decoding.asked if key not in ("method", "samples")}
        return {**models, "method": decoding.asked["method"], **asked, "dial": self.dial(level)}


def _named(dial: Dial) -> str:
    if isinstance(dial, dict):
        return "dial " + ", ".join(f"{name}={each:g}" for name, each in dial.items())
    return f"dial {dial:g}"


def _print_trial(dial: Dial, summary: dict[str, Any], rows: list[Row]) -> None:
    low, high = summary["intervals"].get("goal_rate") or (0, 100)
    print(
        f"{_named(dial)}: goal rate {summary['goal_rate']:.1f}% [{low:.0f}, {high:.0f}], "
        f"kl {summary['kl']:.1f}, coherence {summary['coherence']:.3f}"
    )
    for row in rows[:_SAMPLES_SHOWN]:
        print(f"    {printable(as_text(row['prompt']))} |{printable(row['completion'])}")
    print(flush=True)
