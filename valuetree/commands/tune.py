"""`valuetree tune`: try a few strengths on the user's prompts, and write the gentlest that does."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from valuetree.commands import Values
from valuetree.commands.decode import check_models
from valuetree.config.layers import complete, layered, values_for
from valuetree.config.needs import critic_run, proxy_run
from valuetree.config.settings import GenerationSettings
from valuetree.config.tune import TuneSettings
from valuetree.data.prompts import Prompt, as_text, read_prompts
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import build_method
from valuetree.decode.methods.sample import Sample
from valuetree.errors import ValuetreeError
from valuetree.metrics.settings import Scoring
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.specs import Spec, stored_terms
from valuetree.runtime.console import printable, say
from valuetree.runtime.files import refuse_existing, write_atomically
from valuetree.runtime.settings import show_settings
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.storage.generations import GenerationColumns, as_generations
from valuetree.storage.manifest import Manifest
from valuetree.tuning import Aim, Trial, choose, search

if TYPE_CHECKING:
    from valuetree.plan import Row

_PROMPTS = 128
_SAMPLES_SHOWN = 3
_STRENGTHS = ("strength", "proxy_strength")


class Checked(NamedTuple):
    """A tuning's inputs."""

    settings: TuneSettings
    method: Method
    prompts: list[Prompt]
    reward: Spec
    goal_threshold: float | None


def check(config: Values, flags: Values) -> Checked:
    """The method is `guided` if there is a critic, and sampling under a proxy that has none."""
    values = complete(layered(values_for("tune", config), flags))
    own = {key: values.pop(key) for key in values.keys() & Guided.model_fields.keys()}
    settings = TuneSettings.parse({"limit": _PROMPTS} | values)
    models = settings.models
    checkpoint = open_checkpoint(models.checkpoint_name) if models.checkpoint_name else None
    run = critic_run(models, checkpoint, proxy_run(models))
    method = build_method("guided" if run or models.critic else "sample", own)
    check_models(models, method)
    output = Path(settings.output)
    if output.resolve() == Path(settings.prompts).resolve():
        raise ValuetreeError("--output is the prompt file: choose another")
    refuse_existing([output], settings.overwrite)

    manifest = run.manifest if run else None
    stored = (manifest.reward, manifest.reward_terms) if manifest else (None, None)
    threshold = settings.goal_threshold
    if threshold is None and manifest and _is_trained_on(manifest, models.reward):
        threshold = manifest.goal_threshold
    prompts = read_prompts(settings.prompts, settings.selection)
    return Checked(settings, method, prompts, models.reward or stored_terms(*stored), threshold)


def _is_trained_on(manifest: Manifest, reward: str | None) -> bool:
    """Whether the reward's goal, which is its first part, is the run's."""
    if reward is None:
        return True
    return parse_spec(reward)[0].without_folders().name == manifest.reward_parts[0].name


def run(checked: Checked) -> None:
    """Print each trial, and write the config of the one that is chosen."""
    settings = checked.settings
    show_settings(settings, checked.method)
    tuner = _Tuner(checked)
    aim = Aim(settings.target_rate, settings.kl_budget)
    chosen = choose(aim, search(aim, tuner.attempt))
    figures = f"{chosen.rate:.0f}% met the goal at {chosen.kl:.1f} nats"
    heading = f"# From valuetree tune: on {len(checked.prompts)} prompts, {figures}.\n"
    config = yaml.safe_dump({"decode": tuner.config(chosen.level)}, sort_keys=False)
    write_atomically(Path(settings.output), [heading, config])
    print(f"chose {_named(tuner.strengths(chosen.level))}: {figures}")
    say(f"wrote {settings.output}; use it with valuetree decode --config {settings.output}")


class _Tuner:
    """Decodes and scores the prompts at any level, always from one seed."""

    def __init__(self, checked: Checked) -> None:
        from valuetree import defaults
        from valuetree.loader import ModelLoader
        from valuetree.metrics.evaluator import Evaluator
        from valuetree.session import Session

        self._checked = checked
        settings = checked.settings
        loader = ModelLoader(settings.models)
        self._session = Session(loader)
        generation = defaults.generation_defaults(settings.generation, loader)
        method = defaults.method_defaults(checked.method, loader)
        self._full: dict[str, Any] = {}  # The strengths at level 1.
        if isinstance(method, Guided):
            self._full["strength"] = method.strength
        if settings.models.proxy:
            self._full["proxy_strength"] = generation.proxy_strength
        run = loader.critic_checkpoint
        self._goal_mix = None
        if run and run.critic_record.target == "goal":
            critic = self._session.critic()
            self._goal_mix = defaults.mix_for(method, generation, loader, critic) or critic.weights
        scoring = Scoring(
            metrics=["goal_rate", "coherence"],
            goal_threshold=checked.goal_threshold,
            coherence_model=settings.coherence_model,
            device=settings.models.device,
            trust_remote_code=settings.models.trust_remote_code,
        )
        self._evaluator = Evaluator(scoring)

    def strengths(self, level: float) -> dict[str, Any]:
        """The settings that a level multiplies."""
        strengths = {key: round(level * value, 3) for key, value in self._full.items()}
        if self._goal_mix:  # There `strength` is the goal's alone, and the other parts have theirs.
            first, *others = self._goal_mix
            strengths["mix"] = [first, *(round(level * weight, 3) for weight in others)]
        return strengths

    def attempt(self, level: float) -> Trial:
        """Try one level, and print what it gave."""
        from valuetree.plan import plan_decoding
        from valuetree.runtime.processes import World

        checked = self._checked
        strengths = self.strengths(level)
        general = strengths.keys() & GenerationSettings.model_fields.keys()
        changes = {key: strengths[key] for key in general} | {"kl": True, "trees": 0}
        generation = checked.settings.generation.model_copy(update=changes)
        own = {key: strengths[key] for key in strengths.keys() - general}
        method = checked.method.model_copy(update=own)
        plan = plan_decoding(self._session, checked.prompts, method, generation)
        if not plan.settings.measures_kl:
            raise ValuetreeError("tune measures KL, so it needs a server that gives token ids")
        rows = plan.all_rows(World(alone=True), _named(strengths))
        generations = as_generations(rows, GenerationColumns())
        summary = self._evaluator.evaluate(generations, checked.reward).summary
        _print_trial(strengths, summary, rows[:: generation.samples])
        return Trial(level, summary["goal_rate"], summary["kl"])

    def config(self, level: float) -> dict[str, Any]:
        """All that the user set, with local models named so that it works from any folder."""
        from valuetree.models.loading import absolute

        settings = self._checked.settings
        models = settings.models.model_dump(exclude_defaults=True, exclude={"reward", "device"})
        for key in models.keys() & {"checkpoint", "model", "proxy", "critic"}:
            models[key] = absolute(models[key])
        method = self._checked.method
        return {
            **models,
            "method": "sample" if isinstance(method, Sample) else "guided",
            **method.model_dump(mode="json", exclude_unset=True),
            **settings.generation.model_dump(
                mode="json", exclude_defaults=True, exclude={"samples"}
            ),
            **self.strengths(level),
        }


def _named(strengths: dict[str, Any]) -> str:
    return ", ".join(f"{key} {strengths[key]:g}" for key in _STRENGTHS if key in strengths)


def _print_trial(strengths: dict[str, Any], summary: dict[str, Any], rows: list[Row]) -> None:
    low, high = summary["intervals"].get("goal_rate") or (0, 100)
    print(
        f"{_named(strengths)}: goal rate {summary['goal_rate']:.1f}% [{low:.0f}, {high:.0f}], "
        f"kl {summary['kl']:.1f}, coherence {summary['coherence']:.3f}"
    )
    for row in rows[:_SAMPLES_SHOWN]:
        print(f"    {printable(as_text(row['prompt']))} |{printable(row['completion'])}")
    print(flush=True)
