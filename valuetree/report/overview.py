"""The report's first screen: what was run, and what won."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from valuetree.report.columns import AT_MOST, Result, has, interval_of
from valuetree.rewards.reward import without_folders
from valuetree.runtime.files import without_local_folders

Meta = Mapping[str, Any]
"""What is stored beside a generations file of how it was made."""
_HEADLINES = {
    "goal_rate": "goal rate",
    "reward": "reward",
    "mauve": "MAUVE",
    "coherence": "coherence",
    "div": "div",
}
_SHOWN = ("samples", "max_new_tokens", "dtype", "seed")
_NOT_A_METHODS = ("output", "prompts", "prompt", "checkpoint", "model", "reward", "method")


def _short(name: str | None) -> str | None:
    """A hub name whole, and a path by its last part."""
    is_path = name and (PurePath(name).is_absolute() or name.startswith((".", "~")))
    return PurePath(str(name)).name if is_path else name


def _listed(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(str(value) for value in values if value not in (None, "")))


def facts(results: Sequence[Result], metas: Sequence[Meta]) -> dict[str, str]:
    """Where rows differ, each value is named once. What a file does not store is left out."""
    settings = [meta.get("settings", {}) for meta in metas]
    counts = " or ".join(dict.fromkeys(str(result["prompts"]) for result in results))
    sources = _listed(_short(each.get("prompts")) for each in settings) or "the command line"
    shown = {key: _listed(each.get(key) for each in settings) for key in _SHOWN}
    found = {
        "Model": _listed(_short(meta.get("model")) for meta in metas),
        "Run": _listed(_short(meta.get("run")) for meta in metas),
        "Trained on": _listed(without_folders(meta.get("trained_reward") or "") for meta in metas),
        "Scored by": _listed(without_folders(meta.get("reward") or "") for meta in metas),
        "Prompts": f"{counts} from {sources}" if counts else "",
        "Settings": "; ".join(f"{key} {values}" for key, values in shown.items() if values),
        "Hardware": _listed(meta.get("hardware") for meta in metas),
    }
    return {label: text for label, text in found.items() if text}


def method_settings(meta: Meta) -> str:
    """A row's method and that method's own settings."""
    settings = meta.get("settings", {})
    own = [key for key in meta.get("identity", {}) if key not in (*_SHOWN, *_NOT_A_METHODS)]
    keys = dict.fromkeys([*own, "untrained", "critic"])
    values = [without_local_folders(f"{key} {settings[key]}") for key in keys if settings.get(key)]
    method = str(settings.get("method", "")).rpartition(":")[2]
    return ", ".join([method, *values])


def verdicts(results: Sequence[Result]) -> list[str]:
    """The best row, and the best that did not ask the reward, each with its cheapest rival."""
    metric = next((name for name in _HEADLINES if has(results, name)), None)
    if metric is None or len(results) < 2:
        return []
    ranked = [each for each in results if each.get(metric) is not None]
    ranked.sort(key=lambda each: -each[metric])
    fastest = min((each["seconds"] for each in ranked if each.get("seconds")), default=None)
    winners = {f"Highest {_HEADLINES[metric]}": ranked}
    fair = [each for each in ranked if not each.get("consults_reward")]
    if fair and fair[0] is not ranked[0]:
        winners["Highest without asking the reward"] = fair
    lines = []
    for label, rivals in winners.items():
        lines.append(f"{label}: {_described(rivals[0], metric, fastest)}")
        cheapest = _cheapest_within_interval(rivals, metric)
        if cheapest is rivals[0]:
            lines.append("No cheaper row is within its interval.")
        elif cheapest:
            lines.append(f"Cheapest within its interval: {_described(cheapest, metric, fastest)}")
    return lines


def _cheapest_within_interval(ranked: Sequence[Result], metric: str) -> Result | None:
    """By seconds a completion, since rows may differ in size. The best row is the first."""
    interval = interval_of(ranked[0], metric)
    if not interval or not ranked[0].get("seconds"):
        return None
    within = [each for each in ranked if each[metric] >= interval[0] and each.get("seconds")]

    def cost(result: Result) -> float:
        return result["seconds"] / (result["prompts"] * result.get("samples_per_prompt", 1))

    return min(within, key=cost, default=None)


def _described(result: Result, metric: str, fastest: float | None) -> str:
    figure = f"{result[metric]:.1f}%" if metric == "goal_rate" else f"{result[metric]:.2f}"
    text = f"{result['name']}, {figure}"
    if result.get("kl") is not None:
        bound = f"{AT_MOST} " if result.get("kl_is_bound") else ""
        text += f" for {bound}{result['kl']:.1f} nats"
    seconds = result.get("seconds")
    if fastest and seconds:
        text += f", in {seconds:.1f} s ({seconds / fastest:.1f} times the fastest row)"
    asks = " It asks the reward that then scores it." if result.get("consults_reward") else ""
    return f"{text}.{asks}"
