"""`valuetree decode`."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from valuetree.commands import Values
from valuetree.config.layers import decode_settings
from valuetree.data.prompts import as_text
from valuetree.report.explain import explain
from valuetree.runtime.console import printable, say
from valuetree.runtime.settings import show_settings
from valuetree.storage.generations import read_beside, read_generations
from valuetree.workflows.preflight import read_inputs


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    settings, method = decode_settings(config, flags)
    prompts = read_inputs(settings, method)
    show_settings(settings, method)

    from valuetree.runtime.processes import World
    from valuetree.session import Session
    from valuetree.workflows.decoding import decode_to_file, source_of
    from valuetree.workflows.planning import plan_decoding

    world = World(settings.device)
    generation = settings if settings.output or settings.explain else settings.model_copy(update={"trees": 0})
    source = source_of(settings, world)
    say(f"decoding on {source.device} in {source.dtype}")
    plan = plan_decoding(Session(source), prompts, method, generation)
    if settings.output:
        decode_to_file(settings, plan, world, settings.method)
        if settings.explain and world.is_main:
            _explain_file(Path(settings.output), settings.samples)
    elif settings.prompts is None and settings.samples == world.size == 1 and not settings.explain:
        for piece in chain([plan.tasks[0].prompt.text], plan.driver.stream(plan.tasks[0]), ["\n"]):
            print(_as_lines(piece), end="", flush=True)
    else:
        rows = plan.all_rows(world, settings.method)
        if world.is_main:
            _print_rows(rows, plan.generation.model_dump() | method.model_dump(), as_json=bool(settings.prompts))


def _explain_file(path: Path, samples: int) -> None:
    read = read_generations(path)
    for index, trees in read_beside(path, "trees").get("trees", {}).items():
        row = read.rows[int(index) * samples]
        explain(row.prompt.text, row.token_ids or [], trees, read.meta["settings"])


def _print_rows(rows: Sequence[Values], settings: Values, as_json: bool) -> None:
    for row in rows:
        if "trees" in row:
            explain(as_text(row["prompt"]), row["token_ids"], row.pop("trees"), settings)
        if as_json:
            print(json.dumps(row, default=str))
        else:
            print(_as_lines(as_text(row["prompt"]) + row["completion"]))


def _as_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


