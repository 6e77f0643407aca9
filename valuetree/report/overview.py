"""The report's first screen: what was run, and what won."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from valuetree.report.table import Result
from valuetree.rewards.reward import without_folders

Meta = Mapping[str, Any]
_HEADLINES = {"goal_rate": "goal rate", "reward": "reward", "mauve": "MAUVE", "coherence": "coherence", "div": "div"}
_SHOWN = ("samples", "max_new_tokens", "dtype", "seed")
_NOT_A_METHODS = ("output", "prompts", "prompt", "checkpoint", "model", "reward", "method")


def _short(name: str | None) -> str | None:
    """A hub name whole, and a path by its last part."""
    return PurePath(name).name if name and (PurePath(name).is_absolute() or name.startswith(".")) else name


def facts(results: Sequence[Result], metas: Sequence[Meta]) -> dict[str, str]:
    """Where rows differ, each value is named once. What an earlier release did not store is left out."""

    def named(read: Callable[[Meta], Any]) -> str:
        return ", ".join(dict.fromkeys(str(value) for meta in metas if (value := read(meta)) is not None))

    def setting(key: str) -> Callable[[Meta], Any]:
        return lambda meta: meta.get("settings", {}).get(key)

    counts = " or ".join(dict.fromkeys(str(result["prompts"]) for result in results))
    found = {
        "Model": named(lambda meta: _short(meta.get("model") or setting("model")(meta))),
        "Run": named(lambda meta: _short(meta.get("run"))),
        "Trained on": named(lambda meta: without_folders(meta.get("trained_reward") or "") or None),
        "Scored by": named(lambda meta: without_folders(meta.get("reward") or "") or None),
        "Prompts": counts
        and f"{counts} from {named(lambda meta: _short(setting('prompts')(meta))) or 'the command line'}",
        "Settings": "; ".join(f"{key} {named(setting(key))}" for key in _SHOWN if named(setting(key))),
        "Hardware": named(lambda meta: meta.get("hardware")),
    }
    return {label: text for label, text in found.items() if text}


def method_settings(meta: Meta) -> str:
    """A row's method and that method's own settings."""
    identity, settings = meta.get("identity", {}), meta.get("settings", {})
    own = [key for key in identity if key in settings and key not in (*_SHOWN, *_NOT_A_METHODS)]
    values = [f"{key} {settings[key]}" for key in [*own, "untrained", "critic"] if settings.get(key)]
    return ", ".join([str(settings.get("method", "")).rpartition(":")[2], *values])


def verdicts(results: Sequence[Result]) -> list[str]:
    """The best row and its cost; and, if it asked the reward that scored it, the best that did not."""
    metric = next((name for name in _HEADLINES if any(each.get(name) is not None for each in results)), None)
    if metric is None or len(results) < 2:
        return []
    ranked = sorted((each for each in results if each.get(metric) is not None), key=lambda each: -each[metric])
    fastest = min((each["seconds"] for each in ranked if each.get("seconds")), default=None)

    def described(result: Result) -> str:
        text = (
            f"{result['name']}, {result[metric]:.1f}%"
            if metric == "goal_rate"
            else f"{result['name']}, {result[metric]:.2f}"
        )
        if fastest and result.get("seconds"):
            text += f", in {result['seconds']:.1f} s ({result['seconds'] / fastest:.1f} times the fastest row)"
        return text

    lines = [f"Highest {_HEADLINES[metric]}: {described(ranked[0])}."]
    fair = next((each for each in ranked if not each.get("consults_reward")), None)
    if fair and fair is not ranked[0]:
        lines[0] += " It asks the reward that then scores it."
        lines.append(f"Highest without asking the reward: {described(fair)}.")
    return lines
