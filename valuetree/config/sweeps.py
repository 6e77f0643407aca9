"""From a `compare` config to the rows of its table. A list in place of a value gives a row for each."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from valuetree.config.layers import complete, layered, row_keys
from valuetree.config.settings import CompareSettings, DecodeSettings, parse_decode
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import method_class, method_keys
from valuetree.errors import ValuetreeError, suggest
from valuetree.metrics.settings import Scoring
from valuetree.rewards.specs import parse_spec
from valuetree.runtime.settings import Settings

MAX_ROWS = 2000


@dataclass(frozen=True)
class Entry:
    name: str
    series: str
    """The name without its last swept setting. Entries of one series form a curve."""
    swept: dict[str, Any]
    decode: DecodeSettings
    method: Method
    judge: str | None
    baseline: str | None

    @property
    def path(self) -> Path:
        return Path(str(self.decode.output))


@dataclass(frozen=True)
class Comparison:
    settings: CompareSettings
    scoring: Scoring
    entries: list[Entry]


def plan_comparison(config: Mapping[str, Any], flags: Mapping[str, Any]) -> Comparison:
    values = layered(config, flags)
    if "methods" not in values:
        raise ValuetreeError("compare needs a --config that lists `methods` under `compare`, such as --config demo")
    settings = CompareSettings.pick(values)
    # A row's own reward and judge are passed with the row; these others may be swept, and decoding checks them.
    fixed = {key: value for key, value in values.items() if key == "metrics" or not isinstance(value, list)}
    scoring = Scoring.pick(fixed | {"reward": None, "judge": None})
    sweeps = [sweep for row in settings.methods for sweep in _sweeps(row, config, flags)]
    count = sum(prod(map(len, _lists(sweep).values())) for sweep in sweeps)
    if count > MAX_ROWS:
        raise ValuetreeError(f"this config has {count:,} rows, past the limit of {MAX_ROWS:,}: shorten its lists")
    entries = [entry for sweep in sweeps for entry in _expand(sweep, settings)]
    for key in method_keys() & flags.keys():
        if not any(key in type(entry.method).model_fields for entry in entries):
            raise ValuetreeError(f"no method of this config uses --{key}: drop it")
    names, outputs = {entry.name: entry for entry in entries}, Counter(entry.decode.output for entry in entries)
    for entry in entries:
        if outputs[entry.decode.output] > 1:
            raise ValuetreeError(f"two rows are named {entry.name}: give each its own `name`")
        if entry.baseline and entry.baseline not in names:
            raise ValuetreeError(f"the baseline {entry.baseline} is not a row{suggest(entry.baseline, names)}")
        if entry.baseline and _prompts_of(entry) != _prompts_of(names[entry.baseline]):
            raise ValuetreeError(f"{entry.name} and its baseline {entry.baseline} have different prompts")
    return Comparison(settings, scoring, entries)


def _prompts_of(entry: Entry) -> dict[str, Any]:
    return entry.decode.model_dump(include={"prompt", "prompts", "limit", "offset", "prompt_tokens"})


def _sweeps(row: Mapping[str, Any], config: Mapping[str, Any], flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The row's values for each of its methods, with their lists still in them."""
    Settings.refuse_unknown(row, {*row_keys(), "name", "baseline"}, "under compare, methods: ")
    if "method" not in row:
        raise ValuetreeError(f"each row under `methods` needs a `method`, and this has none: {dict(row)}")
    if isinstance(row["method"], list):
        named = [{**row, "method": each, "name": f"{row.get('name', '')} {each}".strip()} for each in row["method"]]
        return [sweep for each in named for sweep in _sweeps(each, config, flags)]
    unused = method_keys() - method_class(str(row["method"])).model_fields.keys()
    if row.get("model") or row.get("checkpoint"):  # Such a row is there to show that other model.
        flags = {key: value for key, value in flags.items() if key not in ("model", "checkpoint")}
    defaults, overrides = (
        {key: layer[key] for key in layer if key in row_keys() - unused} for layer in (config, flags)
    )
    values = complete(layered(defaults, row, overrides))
    if isinstance(values.get("mix"), list) and all(isinstance(each, int | float) for each in values["mix"]):
        values["mix"] = tuple(values["mix"])  # One mix, not a sweep.
    return [values]


def _lists(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {key: value for key, value in values.items() if isinstance(value, list) and key != "stop"}


def _expand(values: dict[str, Any], settings: CompareSettings) -> list[Entry]:
    title, baseline = (
        str(values.pop("name", str(values["method"]).rpartition(":")[2])),
        values.pop("baseline", settings.baseline),
    )
    lists = _lists(values)
    if empty := [key for key, value in lists.items() if not value]:
        raise ValuetreeError(f"{title}: the list for {empty[0]} is empty")
    entries = []
    for combination in product(*lists.values()):
        swept = dict(zip(lists, combination, strict=True))
        labels = [_label(key, value) for key, value in swept.items()]
        name, chosen = " ".join([title, *labels]), values | swept
        stem = re.sub(r"[^\w.=+-]+", "-", name.lower()).strip("-.")
        output = Path(settings.output_dir, "generations", f"{stem}.jsonl")
        if judge := chosen.pop("judge", None):
            parse_spec(judge)
        decode, method = parse_decode({**chosen, "output": output, "overwrite": settings.overwrite})
        entries.append(Entry(name, " ".join([title, *labels[:-1]]), swept, decode, method, judge, baseline))
    return entries


def _label(key: str, value: Any) -> str:
    if key == "prompts":
        return Path(str(value)).stem
    return f"{key}={Path(value).name if isinstance(value, str) else value}"
