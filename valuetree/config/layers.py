"""Config files and presets: checking them, and layering them under the flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from valuetree.config.commands import EvaluateSettings, PromptsSettings, RunSettings, TuneSettings
from valuetree.config.presets import find_config
from valuetree.config.serve import NOT_FOR_A_SERVER, ServeSettings
from valuetree.config.settings import (
    CompareSettings,
    DecodeSettings,
    GenerationSettings,
    method_only_keys,
)
from valuetree.config.yaml_files import read_yaml
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import method_class, method_keys
from valuetree.errors import ValuetreeError
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import Settings
from valuetree.train.settings import CriticSettings, PpoSettings

SECTIONS: dict[str, list[type[Settings]]] = {
    "train": [PpoSettings],
    "fit-critic": [CriticSettings],
    "decode": [DecodeSettings, GenerationSettings],
    "evaluate": [EvaluateSettings],
    "compare": [CompareSettings, DecodeSettings, GenerationSettings, Scoring],
    "tune": [TuneSettings, GenerationSettings, Guided],
    "run": [RunSettings],
    "prompts": [PromptsSettings],
    "serve": [ServeSettings, GenerationSettings],
}
"""The commands that take a config, with their settings."""
_LEFT_OUT = {"compare": {"method", "output", "explain"}, "serve": NOT_FOR_A_SERVER}
# Giving one of a pair withdraws the other from the layers below.
_RIVALS = {"model": "checkpoint", "checkpoint": "model", "prompt": "prompts", "prompts": "prompt"}
_BLANK = "{prompts}"


def keys_of(command: str) -> set[str]:
    """What a command's section may set. A command that takes a `method` takes its fields too."""
    keys = {key for settings in SECTIONS.get(command, ()) for key in settings.options()}
    own = keys.difference(_LEFT_OUT.get(command, ()))
    return own | method_keys() if "method" in keys else own


def load_config(name: str, above: Sequence[Path] = ()) -> dict[str, Any]:
    """A preset or a file, checked for unknown keys, over whatever it `extends`."""
    path = find_config(name, above[-1] if above else None)
    if any(map(path.samefile, above)):
        raise ValuetreeError(f"{path} extends itself")
    config = read_yaml(path)
    parent = config.pop("extends", None)
    base = load_config(str(parent), [*above, path]) if parent else None
    for place in [config, *(_section(config, command) for command in SECTIONS)]:
        for method in methods_named(place):
            if ".py:" in method:  # Once it is loaded, a plug-in's fields are settings too.
                method_class(method)
    _refuse_unknown(config, path)
    return config if base is None else _extended(base, config)


def methods_named(values: Mapping[str, Any]) -> list[str]:
    """The methods under `method`, and in the rows under `methods`."""
    rows = values.get("methods")
    names: list[Any] = []
    for place in [values, *(rows if isinstance(rows, list) else ())]:
        named = place.get("method") if isinstance(place, Mapping) else None
        names += named if isinstance(named, list) else [named]
    return [str(name) for name in names if name]


def all_keys() -> set[str]:
    """The settings of every command that takes a config."""
    return {key for command in SECTIONS for key in keys_of(command)}


def _refuse_unknown(config: Mapping[str, Any], path: Path) -> None:
    settings = all_keys()
    Settings.refuse_unknown(config, {"extends", *SECTIONS, *settings}, f"{path}: ")
    for command in SECTIONS.keys() & config.keys():
        section = config[command]
        if isinstance(section, dict):
            Settings.refuse_unknown(section, keys_of(command), f"{path}, under {command}: ")
        elif section is not None and command not in settings:
            raise ValuetreeError(f"{path}: {command} should hold indented `key: value` lines")


def _extended(base: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A top-level key beats the base's sections too, or `steps: 5` over a preset would not act."""
    shared = _shared(config)
    sections = {}
    for command in SECTIONS:
        inherited = _section(base, command)
        own = _section(config, command)
        if inherited or own:
            kept = {key: value for key, value in inherited.items() if key not in shared}
            sections[command] = kept | own
    return sections | _shared(base) | shared


def _section(config: Mapping[str, Any], command: str) -> dict[str, Any]:
    return config[command] if isinstance(config.get(command), dict) else {}


def _shared(config: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level settings. `prompts`, or a plug-in's field, may bear the name of a command."""
    settings = all_keys()
    sections = {key for key in SECTIONS if isinstance(config.get(key), dict) or key not in settings}
    return {key: value for key, value in config.items() if key not in sections}


def values_for(command: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """A top-level key serves every command that has it, and the command's own section beats it."""
    keys = keys_of(command)
    if command == "train":
        keys.discard("critic")  # At the top, that is decoding's critic.
    shared = {key: value for key, value in _shared(config).items() if key in keys}
    return layered(shared, _section(config, command))


def values_for_method(config: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The config's `decode` settings, less those that are for another method or for training."""
    values = values_for("decode", config)
    name = flags.get("method", values.get("method"))
    if not name:
        return values
    unused = method_only_keys() - method_class(name).options().keys()
    if name == values.get("method"):  # Any other setting that it lacks is a mistake.
        unused &= (keys_of("train") | keys_of("fit-critic")) & config.keys()
    return {key: value for key, value in values.items() if key not in unused}


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, but their `prompts` fills a blank such as `{prompts}/story.jsonl`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, rival in _RIVALS.items():
            if layer.get(key) is not None and rival not in layer:
                merged.pop(rival, None)
        given = layer.get("prompts")
        only = given[0] if isinstance(given, list) and len(given) == 1 else given
        if needs_prompts(merged) and isinstance(only, str) and _BLANK not in only:
            layer = {**layer, "prompts": filled(merged["prompts"], _BLANK, only)}
        merged |= layer
    return merged


def filled(value: Any, blank: str, text: str) -> Any:
    """A value, or each of a list of them, with `text` in place of `blank`."""
    if isinstance(value, list):
        return [filled(each, blank, text) for each in value]
    return value.replace(blank, text) if isinstance(value, str) else value


def needs_prompts(values: Mapping[str, Any]) -> bool:
    """Whether `prompts` still has a blank for --prompts to fill."""
    return _BLANK in str(values.get("prompts"))


def complete(values: dict[str, Any]) -> dict[str, Any]:
    """Paper presets leave their prompts blank, so that they can never fall back on the demo's."""
    if not needs_prompts(values):
        return values
    prompts = values["prompts"]
    wanted = "FILE" if prompts in (_BLANK, [_BLANK]) else f"DIR, to fill in {prompts}"
    raise ValuetreeError(
        f"this config needs --prompts {wanted}; docs/results.md says where to get the papers' files"
    )
