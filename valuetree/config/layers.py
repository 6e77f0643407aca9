"""Config files and presets: reading them, and layering them under the flags."""

from collections.abc import Collection, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from valuetree.config.evaluate import EvaluateSettings
from valuetree.config.prompts import PromptsSettings
from valuetree.config.run import RunSettings
from valuetree.config.settings import CompareSettings, DecodeSettings, parse_decode
from valuetree.data.text import read_lines
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import method_class, method_keys
from valuetree.errors import ValuetreeError, suggest
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import Settings
from valuetree.train.settings import CriticSettings, PpoSettings

_SETTINGS: dict[str, list[type[Settings]]] = {
    "train": [PpoSettings],
    "fit-critic": [CriticSettings],
    "decode": [DecodeSettings],
    "evaluate": [EvaluateSettings],
    "compare": [CompareSettings, Scoring],
    "run": [RunSettings],
    "prompts": [PromptsSettings],
}
SECTIONS = _SETTINGS.keys()
"""The commands that take a config."""
# Giving one of a pair withdraws the other from the layers below.
_RIVALS = {"model": "checkpoint", "checkpoint": "model", "prompt": "prompts", "prompts": "prompt"}


def row_keys() -> set[str]:
    """What a row of a comparison may set."""
    return {*DecodeSettings.options(), *method_keys(), "judge"} - {"output", "explain", "overwrite", "wandb_project"}


def keys_of(command: str) -> set[str]:
    own = {key for settings in _SETTINGS.get(command, ()) for key in settings.options()}
    return own | {"decode": method_keys(), "compare": row_keys() - {"method"}}.get(command, set())


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # Such as an impossible date.
            raise yaml.MarkedYAMLError(problem=f"quote this value ({error})", problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML lets the last of two equal keys win in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("valuetree.configs"))).glob("*.yaml"))}


def load_config(name: str, above: Collection[Path] = ()) -> dict[str, Any]:
    """A preset or a file, checked for unknown keys, over whatever it `extends`."""
    path = Path(name).expanduser() if Path(name).expanduser().is_file() else presets().get(name)
    if path is None:
        raise ValuetreeError(
            f"--config {name} is no file or preset{suggest(name, presets())}; presets: {', '.join(presets())}"
        )
    if path.resolve() in above:
        raise ValuetreeError(f"{path} extends itself")
    try:
        config = yaml.load("".join(read_lines(path)), _Loader) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValuetreeError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}"
        ) from None
    except RecursionError:
        raise ValuetreeError(f"{path} is nested too deeply to be a config") from None
    if not isinstance(config, dict):
        raise ValuetreeError(f"{path} should hold `key: value` lines")
    parent = config.pop("extends", None)
    neighbour = path.parent / str(parent)
    base = load_config(str(neighbour if neighbour.is_file() else parent), [*above, path.resolve()]) if parent else {}
    _load_own_methods(config)
    Settings.refuse_unknown(config, {"extends", *SECTIONS}.union(*map(keys_of, SECTIONS)), f"{path}: ")
    for command in SECTIONS & config.keys():
        if isinstance(config[command], dict):
            Settings.refuse_unknown(config[command], keys_of(command), f"{path}, under {command}: ")
        elif command != "prompts" and config[command] is not None:
            raise ValuetreeError(f"{path}: {command} should hold indented `key: value` lines")
    if not parent:
        return config
    # A top-level key beats the parent's sections too, or `steps: 5` over a preset would do nothing.
    shared = _shared(config)
    sections = {
        command: {key: value for key, value in _section(base, command).items() if key not in shared}
        | _section(config, command)
        for command in SECTIONS
        if _section(base, command) or _section(config, command)
    }
    return {**sections, **_shared(base), **shared}


def _load_own_methods(config: Mapping[str, Any]) -> None:
    """Their fields are settings too."""
    rows = _section(config, "compare").get("methods", config.get("methods"))
    for place in [config, _section(config, "decode"), *(rows if isinstance(rows, list) else ())]:
        names = place.get("method") if isinstance(place, dict) else None
        for name in names if isinstance(names, list) else [names]:
            if ".py:" in str(name):
                method_class(str(name))


def _section(config: Mapping[str, Any], command: str) -> dict[str, Any]:
    return config[command] if isinstance(config.get(command), dict) else {}


def _shared(config: Mapping[str, Any]) -> dict[str, Any]:
    """`prompts` is a setting as well as a command."""
    sections = SECTIONS if isinstance(config.get("prompts"), dict) else SECTIONS - {"prompts"}
    return {key: value for key, value in config.items() if key not in sections}


def values_for(command: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """A top-level key serves every command that has it, and the command's own section beats it."""
    keys = keys_of(command) - ({"critic"} if command == "train" else set())  # At the top, that is decoding's critic.
    return layered({key: value for key, value in _shared(config).items() if key in keys}, _section(config, command))


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. But `{prompts}` in a value, as in `{prompts}/story.jsonl`, is filled by the later one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if value is not None and _RIVALS.get(key) not in layer:
                merged.pop(_RIVALS.get(key, ""), None)
        for key, value in layer.items():
            given = value[0] if isinstance(value, list) and len(value) == 1 else value
            fills = key == "prompts" and isinstance(given, str) and needs_prompts(merged) and "{prompts}" not in given
            merged[key] = filled(merged[key], "{prompts}", given) if fills else value
    return merged


def filled(value: Any, blank: str, text: str) -> Any:
    if isinstance(value, list):
        return [filled(each, blank, text) for each in value]
    return value.replace(blank, text) if isinstance(value, str) else value


def needs_prompts(values: Mapping[str, Any]) -> bool:
    return "{prompts}" in str(values.get("prompts"))


def complete(values: dict[str, Any]) -> dict[str, Any]:
    """Paper presets leave their prompts blank, so that they can never fall back on the demo's."""
    if needs_prompts(values):
        what = "FILE" if values["prompts"] in ("{prompts}", ["{prompts}"]) else f"DIR, to fill in {values['prompts']}"
        raise ValuetreeError(f"this config needs --prompts {what}; docs/results.md says where to get the papers' files")
    return values


def decode_settings(config: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[DecodeSettings, Method]:
    """`decode`'s flags over its config. A flag that the method would ignore is an error."""
    defaults = values_for("decode", config)
    name = flags.get("method", defaults.get("method"))
    if name:
        # The config's settings for another method, or for training, are not the user's mistake.
        for_training = (keys_of("train") | keys_of("fit-critic")) & config.keys()
        foreign = method_keys() if name != defaults.get("method") else for_training & method_keys()
        unused = foreign - method_class(str(name)).model_fields.keys()
        defaults = {key: value for key, value in defaults.items() if key not in unused}
    settings, method = parse_decode(complete(layered(defaults, flags)))
    for flag in sorted(flags.keys() & {"critic", "mix"}):
        if "critic" not in method.needs():
            raise ValuetreeError(f"--method {settings.method}, as set, ignores --{flag}: drop it")
    if "reward" in flags and "reward" not in method.needs() and not settings.output:
        raise ValuetreeError(f"--method {settings.method}, as set, ignores --reward: drop it, or add --guide reward")
    return settings, method
