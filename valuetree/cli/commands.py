"""The commands. Each checks its input first, and only then imports torch."""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from valuetree.config.layers import complete, decode_settings, layered, values_for
from valuetree.config.pipeline import plan_run
from valuetree.config.settings import (
    CompareSettings,
    DecodeSettings,
    EvaluateSettings,
    ExportSettings,
    PromptsSettings,
    RunSettings,
)
from valuetree.config.sweeps import Comparison, plan_comparison
from valuetree.data.prompts import as_text
from valuetree.decode.methods.registry import build_method
from valuetree.metrics.settings import Scoring
from valuetree.report.explain import explain
from valuetree.report.sheets import SheetSettings, print_verdict, read_sheets, write_sheet
from valuetree.report.table import print_table
from valuetree.runtime.console import is_main, printable, say
from valuetree.runtime.settings import Settings
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.storage.generations import read_beside, read_generations
from valuetree.train.settings import CriticSettings, PpoSettings
from valuetree.workflows.preflight import check_export_folder, check_results_folder, read_inputs, read_rows
from valuetree.workflows.running import check_stages, run_trainings
from valuetree.workflows.training import critic_settings, run_training

Values = dict[str, Any]


def _show(*settings: Settings) -> None:
    values = {key: value for each in settings for key, value in each.model_dump().items() if value is not None}
    say("settings: " + " ".join(f"{key}={value!r:.200}" for key, value in values.items()))


def _train(config: Values, flags: Values) -> None:
    run_training(PpoSettings.parse(complete(layered(values_for("train", config), flags))), announce=_show)


def _fit_critic(config: Values, flags: Values) -> None:
    run_training(critic_settings(complete(layered(values_for("fit-critic", config), flags))), announce=_show)


def _decode(config: Values, flags: Values) -> None:
    settings, method = decode_settings(config, flags)
    prompts = read_inputs(settings, method)
    _show(settings, method)

    from valuetree.runtime.processes import World
    from valuetree.workflows.bundle import ModelBundle
    from valuetree.workflows.decoding import decode_to_file, source_of
    from valuetree.workflows.planning import plan_decoding

    world = World(settings.device)
    generation = settings if settings.output or settings.explain else settings.model_copy(update={"trees": 0})
    source = source_of(settings, world)
    say(f"decoding on {source.device} in {source.dtype}")
    plan = plan_decoding(ModelBundle(source), prompts, method, generation)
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


def _evaluate(config: Values, flags: Values) -> None:
    paths = flags.pop("files")
    settings = EvaluateSettings.parse(layered(values_for("evaluate", config), flags))
    files = [read_generations(Path(path), settings.limit, settings) for path in paths]

    from valuetree.metrics.evaluator import Evaluator

    evaluator = Evaluator(settings)
    results = [evaluator.evaluate(each, settings.reward, settings.judge).summary for each in files]
    if settings.as_json:
        print(json.dumps(results, indent=1))
    else:
        print_table(results, settings.format)


def _run_comparison(comparison: Comparison) -> None:
    check_results_folder(Path(comparison.settings.output_dir))
    comparison, prompts = read_rows(comparison)
    say(f"comparing {', '.join(entry.name for entry in comparison.entries)}")

    from valuetree.workflows.comparing import compare

    results = compare(comparison, prompts)
    if is_main():
        print_table(results, comparison.settings.format)


def _compare(config: Values, flags: Values) -> None:
    _run_comparison(plan_comparison(values_for("compare", config), flags))


def _run(config: Values, flags: Values) -> None:
    trainings, comparison = plan_run(config, flags)
    check_stages(trainings, comparison)
    run_trainings(trainings)
    _run_comparison(comparison)


def _prompts(config: Values, flags: Values) -> None:
    settings = PromptsSettings.parse(layered(values_for("prompts", config), flags))

    from valuetree.workflows.prompt_sets import build_prompt_sets

    for path, count in build_prompt_sets(settings).items():
        print(f"{count:>7} {printable(path)}")


def _report(config: Values, flags: Values) -> None:
    from valuetree.report.page import write_report

    print(printable(str(write_report(Path(flags["dir"])))))


def _export(config: Values, flags: Values) -> None:
    settings = ExportSettings.parse(flags)
    checkpoint = open_checkpoint(settings.checkpoint)
    check_export_folder(settings, checkpoint)

    from valuetree.workflows.exporting import export

    export(settings, checkpoint)


def _check_method(config: Values, flags: Values) -> None:
    name = flags.pop("method")
    method = build_method(name, flags)

    from valuetree.workflows.method_check import check

    check(method)
    print(printable(f"{name} keeps the rules"))


def _ab_sheet(config: Values, flags: Values) -> None:
    first, second = (read_generations(Path(flags.pop(name))) for name in ("first", "second"))
    settings = SheetSettings.parse(flags)
    count = write_sheet(first, second, settings)
    say(f"wrote {count} pairs to {settings.output}; keep {settings.key} from the raters")


def _ab_results(config: Values, flags: Values) -> None:
    verdict = read_sheets([Path(path) for path in flags["sheets"]], Path(flags["key"]))
    if flags["json"]:
        print(json.dumps(verdict, indent=1))
    else:
        print_verdict(verdict)


class Command(NamedTuple):
    run: Callable[[Values, Values], None]
    settings: Sequence[type[Settings]] = ()
    summary: str = ""


COMMANDS = {
    "train": Command(_train, [PpoSettings]),
    "fit-critic": Command(_fit_critic, [CriticSettings]),
    "decode": Command(_decode, [DecodeSettings]),
    "evaluate": Command(_evaluate, [EvaluateSettings]),
    "compare": Command(_compare, [CompareSettings, DecodeSettings, Scoring]),
    "run": Command(_run, [RunSettings]),
    "report": Command(_report, summary="Write DIR/report.html from the results and runs under DIR."),
    "prompts": Command(_prompts, [PromptsSettings]),
    "export": Command(_export, [ExportSettings]),
    "check-method": Command(_check_method, summary="Run a method of your own on stand-ins for the models."),
    "ab-sheet": Command(_ab_sheet, [SheetSettings]),
    "ab-results": Command(_ab_results, summary="Read filled A/B sheets into win, tie and loss rates."),
}
