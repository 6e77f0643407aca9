"""The report's first screen: what was run, and what won."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from valuetree.report.columns import AT_MOST, Result, grouped, headline_of, interval_of, name_of
from valuetree.rewards.reward import without_folders
from valuetree.runtime.console import printable
from valuetree.runtime.files import without_local_folders
from valuetree.storage.generations import GenerationFile

Meta = Mapping[str, Any]
"""What is stored beside a generations file of how it was made."""
_SHOWN = ("samples", "max_new_tokens", "dtype", "seed")
_NOT_A_METHODS = ("output", "prompts", "prompt", "checkpoint", "model", "reward", "method")
_EXAMPLE_CHARACTERS = 80


def _listed(values: Iterable[object], between: str = ", ") -> str:
    texts = (without_local_folders(str(value)) for value in values if value not in (None, ""))
    return between.join(dict.fromkeys(texts))


def task_sentence(results: Sequence[Result], file: GenerationFile) -> str:
    """What the methods were asked to do."""
    example = " ".join(file.rows[0].prompt.text.split())
    if len(example) > _EXAMPLE_CHARACTERS:
        example = f"{example[:_EXAMPLE_CHARACTERS]}…"
    task = f"The task is to continue prompts such as “{printable(example)}”"
    goal = _listed(grouped(results, "goal"), " or ")
    return f"{task}, and the goal is {goal}." if goal else f"{task}."


def facts(results: Sequence[Result], metas: Sequence[Meta]) -> dict[str, str]:
    """Where rows differ, each value is named once. What a file does not store is left out."""
    settings = [meta.get("settings", {}) for meta in metas]
    counts = _listed(grouped(results, "prompts"), " or ")
    sources = _listed(each.get("prompts") for each in settings) or "the command line"
    shown = {key: _listed(each.get(key) for each in settings) for key in _SHOWN}
    found = {
        "Model": _listed(grouped(metas, "model")),
        "Run": _listed(grouped(metas, "run")),
        "Trained on": _listed(without_folders(meta.get("trained_reward") or "") for meta in metas),
        "Scored by": _listed(grouped(results, "scored_by")),
        "Prompts": counts and f"{counts} from {sources}",
        "Settings": "; ".join(f"{key} {values}" for key, values in shown.items() if values),
        "Hardware": _listed(grouped(metas, "hardware")),
    }
    return {label: text for label, text in found.items() if text}


def method_settings(meta: Meta) -> str:
    """A row's method and that method's own settings."""
    settings = meta.get("settings", {})
    own = [key for key in meta.get("identity", {}) if key not in (*_SHOWN, *_NOT_A_METHODS)]
    values = [
        f"{key} {settings[key]}" for key in [*own, "untrained", "critic"] if settings.get(key)
    ]
    return _listed([str(settings.get("method", "")).rpartition(":")[2], *values])


def _rankings(results: Sequence[Result]) -> Iterator[list[list[Result]]]:
    """Each task's rows, best first. If the best asks the reward, also those that do not."""
    metric, _ = headline_of(results)
    for rivals in grouped(results, "task").values():
        ranked = [each for each in rivals if each.get(metric) is not None]
        ranked.sort(key=lambda each: -each[metric])
        fair = [each for each in ranked if not each.get("consults_reward")]
        if len(ranked) > 1:
            yield [ranked, fair] if fair and fair[0] is not ranked[0] else [ranked]


def winners(results: Sequence[Result]) -> Iterator[str]:
    """A sentence for each task."""
    metric, words = headline_of(results)
    for rankings in _rankings(results):
        best, *fair = (_figure(ranked[0], metric) for ranked in rankings)
        first, second = rankings[0][:2]
        if first[metric] == second[metric]:
            best += f", level with {name_of(second)}"
        others = f", and without asking the reward, {fair[0]}" if fair else ""
        yield f"Highest {words}: {best}{others}."


def verdicts(results: Sequence[Result]) -> Iterator[str]:
    """The best row, and the best that did not ask the reward, each with its cheapest rival."""
    metric, words = headline_of(results)
    labels = (f"Highest {words}", "Highest without asking the reward")
    for rankings in _rankings(results):
        fastest = min((each["seconds"] for each in rankings[0] if each.get("seconds")), default=0)
        for label, ranked in zip(labels, rankings, strict=False):
            yield f"{label}: {_described(ranked[0], metric, fastest)}"
            cheapest = _cheapest_within_interval(ranked, metric)
            if cheapest is ranked[0]:
                yield "No cheaper row is within its interval."
            elif cheapest:
                yield f"Cheapest within its interval: {_described(cheapest, metric, fastest)}"


def _cheapest_within_interval(ranked: Sequence[Result], metric: str) -> Result | None:
    """By seconds a completion, since rows may differ in size. The best row is the first."""
    interval = interval_of(ranked[0], metric)
    if not interval or not ranked[0].get("seconds"):
        return None
    within = [each for each in ranked if each[metric] >= interval[0] and each.get("seconds")]

    def cost(result: Result) -> float:
        return result["seconds"] / (result["prompts"] * result.get("samples_per_prompt", 1))

    return min(within, key=cost, default=None)


def _figure(result: Result, metric: str) -> str:
    figure = f"{result[metric]:.1f}%" if metric == "goal_rate" else f"{result[metric]:.2f}"
    text = f"{name_of(result)}, {figure}"
    bound = f"{AT_MOST} " if result.get("kl_is_bound") else ""
    return text if result.get("kl") is None else f"{text} for {bound}{result['kl']:.1f} nats"


def _described(result: Result, metric: str, fastest: float) -> str:
    text = _figure(result, metric)
    if seconds := result.get("seconds"):
        text += f", in {seconds:.1f} s ({seconds / fastest:.1f} times the fastest row)"
    asks = " It asks the reward that then scores it." if result.get("consults_reward") else ""
    return f"{text}.{asks}"
