"""From a `compare` config to its rows. A list in place of a value gives a row for each."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_args

from valuetree.config.layers import complete, keys_of, layered
from valuetree.config.proxies import INSTRUCTION
from valuetree.config.resolve import Decoding, resolve_command
from valuetree.config.runs import Runs
from valuetree.config.settings import CompareSettings, DecodeSettings, method_only_keys
from valuetree.data.prompts import Prompt
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import method_class
from valuetree.errors import ValuetreeError, suggest
from valuetree.metrics.settings import Metric, Scoring, check_judge
from valuetree.runtime.settings import Output, Settings

MAX_ROWS = 2000
_LONGEST_STEM = 200  # In bytes. The files beside a row's have longer names still.


@dataclass(frozen=True)
class Entry:
    """One row of a comparison."""

    name: str
    series: str
    """The name without its last swept setting. Entries of one series form a curve."""
    swept: dict[str, Any]
    decode: DecodeSettings
    decoding: Decoding
    """Its runs are opened only when the row is checked, since they may still be to train."""
    judge: str | None
    baseline: str | None
    published: dict[str, float]
    """A paper's figures for this row, by metric."""
    prompts: Sequence[Prompt] = ()
    """They too are read when it is checked."""

    @property
    def path(self) -> Path:
        """Its generations file."""
        return Path(str(self.decode.output))


@dataclass(frozen=True)
class Comparison:
    """A table's rows, and how they are scored."""

    settings: CompareSettings
    scoring: Scoring
    entries: list[Entry]


def plan_comparison(config: Mapping[str, Any], flags: Mapping[str, Any]) -> Comparison:
    """Each row's settings are the config's, then its own, then the flags."""
    whole_table = {"format": "text"} if "metrics" in flags else {}
    values = layered(whole_table, config, flags)
    if "methods" not in values:
        raise ValuetreeError(
            "compare needs a --config that lists `methods` under `compare`, such as --config demo"
        )
    settings = CompareSettings.pick(values)
    # The judge goes with each row. A list is a sweep, which decoding checks.
    swept = {key for key, value in values.items() if isinstance(value, list)} - {"metrics"}
    fixed = {key: value for key, value in values.items() if key not in swept}
    scoring = Scoring.pick(fixed | {"judge": None})
    rows = [each for row in settings.methods for each in _one_for_each_method(row)]
    methods = [method_class(str(row["method"])) for row in rows]
    for key in method_only_keys() & flags.keys():
        if not any(key in method.model_fields for method in methods):
            raise ValuetreeError(f"no method of this config uses --{key}: drop it")
    sweeps = [_values_of(row, config, flags) for row in rows]
    count = sum(prod(map(len, _lists(sweep).values())) for sweep in sweeps)
    if count > MAX_ROWS:
        raise ValuetreeError(
            f"this config has {count:,} rows, past the limit of {MAX_ROWS:,}: shorten its lists"
        )
    entries = [entry for sweep in sweeps for entry in _expand(sweep, settings)]
    _check_names(entries)
    _check_judges(entries)
    return Comparison(settings, scoring, entries)


def _check_names(entries: list[Entry]) -> None:
    by_name = {entry.name: entry for entry in entries}
    outputs = Counter(entry.path for entry in entries)
    for entry in entries:
        baseline = entry.baseline
        if outputs[entry.path] > 1:
            raise ValuetreeError(f"two rows are named {entry.name}: give each its own `name`")
        if baseline and baseline not in by_name:
            hint = suggest(baseline, by_name)
            raise ValuetreeError(f"the baseline {baseline} is not a row{hint}")
        if baseline and _prompts_of(entry) != _prompts_of(by_name[baseline]):
            raise ValuetreeError(f"{entry.name} and its baseline {baseline} have different prompts")


def _check_judges(entries: list[Entry]) -> None:
    """The judge's column must mean the same in all rows that answer the same prompts."""
    firsts: dict[str | None, Entry] = {}
    for entry in (each for each in entries if each.judge):
        first = firsts.setdefault(entry.decode.prompts, entry)
        if first.judge != entry.judge:
            raise ValuetreeError(
                f"{first.name} and {entry.name} have the same prompts and different judges: "
                "use one, and score the files with the other by valuetree evaluate"
            )


def _prompts_of(entry: Entry) -> tuple[Any, ...]:
    decode = entry.decode
    rows = decode.selection.limit, decode.selection.offset
    return decode.prompt, decode.prompts, rows, entry.decoding.generation.prompt_tokens


def _row_keys() -> set[str]:
    return {*keys_of("decode"), "judge"} - {"output", "explain", *Output.options()}


def _one_for_each_method(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    known = {*_row_keys(), "name", "baseline", "published"}
    Settings.refuse_unknown(row, known, "under compare, methods: ")
    if "method" not in row:
        raise ValuetreeError(
            f"each row under `methods` needs a `method`, and this has none: {dict(row)}"
        )
    if not isinstance(row["method"], list):
        return [row]
    name = row.get("name", "")
    return [{**row, "method": each, "name": f"{name} {each}".strip()} for each in row["method"]]


def _values_of(
    row: Mapping[str, Any], config: Mapping[str, Any], flags: Mapping[str, Any]
) -> dict[str, Any]:
    """A row's values, with their lists still in them. It takes each setting that its method has."""
    method = method_class(row["method"])
    keys = (_row_keys() - method_only_keys()) | method.options().keys()
    if "proxy" in row and row["proxy"] is None:  # Such a row shows the model unsteered.
        keys -= {"proxy", "proxy_strength", "dial"}
    if row.get("checkpoint") or ("server" in row and row["server"] is None):  # It runs here.
        keys -= {"server", "tokenizer"}
    defaults = {key: value for key, value in config.items() if key in keys}
    if row.get("model") or row.get("checkpoint"):  # It is there to show that other model.
        keys -= {"model", "checkpoint"}
    overrides = {key: value for key, value in flags.items() if key in keys}
    named_dials = overrides.pop("dial") if isinstance(overrides.get("dial"), dict) else None
    values = complete(layered(defaults, row, overrides))
    values["flags"] = {"dial": named_dials} if named_dials else {}  # They turn only their own.
    has_a_dial = values.get("proxy") or issubclass(method, Guided) or "dial" in method.options()
    if row.get("dial") is not None and not has_a_dial:
        raise ValuetreeError(f"a row's dial needs a proxy, or the method guided: {dict(row)}")
    mix = values.get("mix")
    if isinstance(mix, list) and all(isinstance(each, int | float) for each in mix):
        values["mix"] = tuple(mix)  # One mix, not a sweep.
    return values


def _lists(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    lists = {key: value for key, value in values.items() if isinstance(value, list)}
    lists.pop("stop", None)
    return lists


def _expand(values: dict[str, Any], settings: CompareSettings) -> list[Entry]:
    title = str(values.pop("name", str(values["method"]).rpartition(":")[2]))
    flags = values.pop("flags")
    baseline = values.pop("baseline", settings.baseline)
    published = values.pop("published", None) or {}
    if not isinstance(published, dict) or not set(map(type, published.values())) <= {int, float}:
        raise ValuetreeError(f"{title}: published should be like {{goal_rate: 52.4}}")
    Settings.refuse_unknown(published, {*get_args(Metric), "judge_rate"}, f"{title}, published: ")
    lists = _lists(values)
    for key in (key for key, value in lists.items() if not value):
        raise ValuetreeError(f"{title}: the list for {key} is empty")
    entries = []
    for combination in product(*lists.values()):
        swept = dict(zip(lists, combination, strict=True))
        labels = [_label(key, value) for key, value in swept.items()]
        name = " ".join([title, *labels])
        series = " ".join([title, *labels[:-1]])
        output = Path(settings.output_dir, "generations", f"{_stem(name)}.jsonl")
        chosen: dict[str, Any] = values | swept
        chosen |= {"output": output, "overwrite": settings.overwrite}
        judge = chosen.pop("judge", None)
        check_judge(judge)
        decode, decoding = resolve_command(DecodeSettings, flags, chosen, Runs)
        entries.append(Entry(name, series, swept, decode, decoding, judge, baseline, published))
    return entries


def _stem(name: str) -> str:
    """A row's name as that of a file."""
    stem = re.sub(r"[^\w.=+-]+", "-", name.lower()).strip("-.")
    if len(stem.encode()) <= _LONGEST_STEM:
        return stem
    return f"{stem[:40]}-{hashlib.sha256(stem.encode()).hexdigest()[:16]}"


def _label(key: str, value: Any) -> str:
    if key == "prompts":
        return Path(str(value)).stem
    is_path = isinstance(value, str) and INSTRUCTION not in value
    return f"{key}={Path(value).name if is_path else value}"
