"""The report's first screen: what was run, and what won."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from valuetree.report.columns import AT_MOST, Result, has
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
    models = [meta.get("model") or meta.get("settings", {}).get("model") for meta in metas]
    counts = " or ".join(dict.fromkeys(str(result["prompts"]) for result in results))
    sources = _listed(_short(each.get("prompts")) for each in settings) or "the command line"
    shown = {key: _listed(each.get(key) for each in settings) for key in _SHOWN}
    found = {
        "Model": _listed(map(_short, models)),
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
    """The best row and its cost. If it asked the reward that scored it, the best that did not."""
    metric = next((name for name in _HEADLINES if has(results, name)), None)
    if metric is None or len(results) < 2:
        return []
    ranked = [each for each in results if each.get(metric) is not None]
    ranked.sort(key=lambda each: -each[metric])
    fastest = min((each["seconds"] for each in ranked if each.get("seconds")), default=None)
    lines = [f"Highest {_HEADLINES[metric]}: {_described(ranked[0], metric, fastest)}."]
    fair = next((each for each in ranked if not each.get("consults_reward")), None)
    if fair and fair is not ranked[0]:
        lines[0] += " It asks the reward that then scores it."
        lines.append(f"Highest without asking the reward: {_described(fair, metric, fastest)}.")
    return lines


def _described(result: Result, metric: str, fastest: float | None) -> str:
    figure = f"{result[metric]:.1f}%" if metric == "goal_rate" else f"{result[metric]:.2f}"
    text = f"{result['name']}, {figure}"
    if result.get("kl") is not None:
        bound = f"{AT_MOST} " if result.get("kl_is_bound") else ""
        text += f" for {bound}{result['kl']:.1f} nats"
    seconds = result.get("seconds")
    if fastest and seconds:
        text += f", in {seconds:.1f} s ({seconds / fastest:.1f} times the fastest row)"
    return text
