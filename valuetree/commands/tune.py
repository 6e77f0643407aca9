"""`valuetree tune`: try a few dials on the user's prompts, and write the gentlest that does."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from valuetree.commands import Values
from valuetree.commands.tune_search import Aim, Trial, choose, search
from valuetree.config.commands import TuneSettings
from valuetree.config.layers import values_for
from valuetree.config.resolve import Decoding, resolve_command
from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt, read_prompts
from valuetree.errors import ValuetreeError
from valuetree.metrics.settings import Scoring
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.specs import Spec
from valuetree.runtime.console import printable, say, warn
from valuetree.runtime.files import refuse_existing, write_atomically
from valuetree.runtime.settings import show_settings
from valuetree.storage.checkpoints import Checkpoint
from valuetree.storage.generations import Generation, GenerationColumns, as_generations

_PROMPTS = 128
_SAMPLES_SHOWN = 3
Dial = float | dict[str, float]


def main(config: Values, flags: Values) -> None:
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
    prompts = read_prompts(settings.prompts, settings.selection)
    show_settings(settings, but=ModelSettings.options())

    aim = Aim(settings.target_rate, settings.kl_budget)
    attempt = _trials(settings, decoding, prompts, runs.reward(runs.critic))
    chosen = choose(aim, search(aim, attempt))
    dial = _dial(decoding, chosen.level)
    figures = f"{chosen.rate:.0f}% met the goal at {chosen.kl:.1f} nats"
    heading = f"# From valuetree tune: on {len(prompts)} prompts, {figures}.\n"
    tuned = {"decode": _all_that_was_set(settings.models, decoding) | {"dial": dial}}
    if output.exists() and not settings.overwrite:
        numbered = (output.with_stem(f"{output.stem}-{number}") for number in count(2))
        output = next(path for path in numbered if not path.exists())
        warn(f"{settings.output} has appeared since the tuning began, and is left as it is")
    write_atomically(output, [heading, yaml.safe_dump(tuned, sort_keys=False)])
    print(f"chose {_named(dial)}: {figures}")
    say(f"wrote {output}; use it with valuetree decode --config {output}")


def _trials(
    settings: TuneSettings, decoding: Decoding, prompts: list[Prompt], reward: Spec
) -> Callable[[float], Trial]:
    """A function that decodes and scores the prompts at any level, always from one seed."""
    from valuetree.load import Models
    from valuetree.metrics.evaluator import Evaluator
    from valuetree.networks import Networks
    from valuetree.plan import plan_decoding
    from valuetree.runtime.processes import World

    models = Models(settings.models)
    networks = Networks(models)
    decoding = decoding.on(models.runs)
    scoring = Scoring(
        metrics=["goal_rate", "coherence"],
        goal_threshold=_threshold(settings, models.runs.critic),
        coherence_model=settings.coherence_model,
        device=settings.models.device,
        trust_remote_code=settings.models.trust_remote_code,
    )
    evaluator = Evaluator(scoring)

    def attempt(level: float) -> Trial:
        dial = _dial(decoding, level)
        dialled = decoding.with_flags({"dial": dial, "kl": True, "trees": 0})
        plan = plan_decoding(networks, dialled, prompts)
        if not plan.settings.measures_kl:
            raise ValuetreeError("tune measures KL, so it needs a server that gives token ids")
        rows = plan.all_rows(World(alone=True), _named(dial))
        card = evaluator.evaluate(as_generations(rows, GenerationColumns()), reward)
        _print_trial(dial, card.summary, card.rows[:: decoding.generation.samples])
        return Trial(level, card.summary["goal_rate"], card.summary["kl"])

    return attempt


def _threshold(settings: TuneSettings, run: Checkpoint | None) -> float | None:
    """The run's holds only if the reward's goal, which is its first part, is the run's."""
    if settings.goal_threshold is not None or run is None:
        return settings.goal_threshold
    reward = settings.models.reward
    if reward and parse_spec(reward)[0].without_folders().name != run.manifest.reward_parts[0].name:
        return None
    return run.manifest.goal_threshold


def _dial(decoding: Decoding, level: float) -> Dial:
    """The level, times any dial that was given."""
    given = decoding.generation.dial
    if not isinstance(given, dict):
        return round(level * (1 if given is None else given), 4)
    return {name: round(level * given.get(name, 1), 4) for name in decoding.strengths}


def _all_that_was_set(settings: ModelSettings, decoding: Decoding) -> Values:
    """With local models named so that the config works from any folder."""
    from valuetree.models.loading import absolute

    models = settings.model_dump(exclude_defaults=True, exclude={"reward", "device"})
    for key in models.keys() & {"checkpoint", "model", "critic"}:
        models[key] = absolute(models[key])
    if settings.proxies:
        trained = settings.proxies.keys() - settings.instructions.keys()
        folders = {name: absolute(settings.proxies[name]) for name in trained}
        models["proxy"] = settings.proxies | folders
    decoding = decoding.with_flags({"dial": 1})
    values = decoding.method.model_dump(mode="json") | decoding.generation.model_dump(mode="json")
    asked = {key: values[key] for key in decoding.asked if key not in ("method", "samples")}
    return {**models, "method": decoding.asked["method"], **asked}


def _named(dial: Dial) -> str:
    if isinstance(dial, dict):
        return "dial " + ", ".join(f"{name}={each:g}" for name, each in dial.items())
    return f"dial {dial:g}"


def _print_trial(dial: Dial, summary: dict[str, Any], rows: list[Generation]) -> None:
    low, high = summary["intervals"].get("goal_rate") or (0, 100)
    print(
        f"{_named(dial)}: goal rate {summary['goal_rate']:.1f}% [{low:.0f}, {high:.0f}], "
        f"kl {summary['kl']:.1f}, coherence {summary['coherence']:.3f}"
    )
    for row in rows[:_SAMPLES_SHOWN]:
        print(f"    {printable(row.prompt.text)} |{printable(row.completion)}")
    print(flush=True)
