"""The command line. Each command checks its input first, and only then imports torch."""

import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from valuetree import __version__
from valuetree.config import KEYS, complete, layered, load_config, presets, values_for
from valuetree.core.allocator import tune_allocator
from valuetree.core.console import is_main, printable, say
from valuetree.core.errors import ValuetreeError
from valuetree.core.generations import read_beside, read_generations
from valuetree.core.prompts import as_text
from valuetree.core.settings import Settings
from valuetree.core.signals import Stopped
from valuetree.decode.registry import METHOD_KEYS, method_class
from valuetree.flags import Parser, add_method_settings, add_settings, with_underscores
from valuetree.preflight import read_inputs
from valuetree.running import plan_run, run_trainings
from valuetree.settings import (
    CompareSettings,
    DecodeSettings,
    EvaluateSettings,
    PromptsSettings,
    RunSettings,
    Scoring,
    SheetSettings,
    parse_decode,
)
from valuetree.sweeps import Comparison, plan_comparison
from valuetree.train.settings import CriticSettings, PpoSettings
from valuetree.training import critic_settings, run_training

Values = dict[str, Any]


def _show(*settings: Settings) -> None:
    values = {key: value for each in settings for key, value in each.model_dump().items() if value is not None}
    say("settings: " + " ".join(f"{key}={value!r:.200}" for key, value in values.items()))


def _train(config: Values, flags: Values) -> None:
    run_training(PpoSettings.parse(complete(layered(values_for("train", config), flags))), announce=_show)


def _fit_critic(config: Values, flags: Values) -> None:
    run_training(critic_settings(complete(layered(values_for("fit-critic", config), flags))), announce=_show)


def _decode(config: Values, flags: Values) -> None:
    defaults = values_for("decode", config)
    if name := flags.get("method", defaults.get("method")):
        # The config's settings for another method, or for training, are not the user's mistake.
        foreign = (
            METHOD_KEYS if name != defaults.get("method") else (KEYS["train"] | KEYS["fit-critic"]) & config.keys()
        )
        unused = (foreign & METHOD_KEYS) - method_class(str(name)).model_fields.keys()
        defaults = {key: value for key, value in defaults.items() if key not in unused}
    settings, method = parse_decode(complete(layered(defaults, flags)))
    if "critic" in flags and "critic" not in method.needs():
        raise ValuetreeError(f"--method {settings.method}, as set, ignores --critic: drop it")
    if "reward" in flags and "reward" not in method.needs() and not settings.output:
        raise ValuetreeError(f"--method {settings.method}, as set, ignores --reward: drop it, or add --guide reward")
    prompts = read_inputs(settings, method)
    _show(settings, method)

    from valuetree.core.processes import World
    from valuetree.decoding import decode_rows, decode_to_file
    from valuetree.lineup import Lineup
    from valuetree.metrics.explain import explain

    world = World(settings.device)
    if settings.output:
        decode_to_file(settings, method, prompts, world, Lineup(world.place(settings)), settings.method)
        if settings.explain and world.is_main:
            rows = read_generations(Path(settings.output)).rows
            for index, trees in read_beside(Path(settings.output), "trees").get("trees", {}).items():
                row = rows[int(index) * settings.samples]
                explain(row.prompt.text, row.token_ids or [], trees)
        return
    for each in decode_rows(settings, method, prompts, world)[: None if world.is_main else 0]:
        if trees := each.pop("trees", None):
            explain(as_text(each["prompt"]), each["token_ids"], trees)
        if settings.prompts:
            print(json.dumps(each, default=str))
        else:
            print("\n".join(map(printable, (each["prompt"] + each["completion"]).split("\n"))))


def _evaluate(config: Values, flags: Values) -> None:
    paths = flags.pop("files")
    settings = EvaluateSettings.parse(layered(values_for("evaluate", config), flags))
    files = [read_generations(Path(path), settings.limit) for path in paths]

    from valuetree.metrics.evaluator import Evaluator
    from valuetree.metrics.table import print_table

    evaluator = Evaluator(settings)
    results = [evaluator.evaluate(each, settings.reward, settings.judge).summary for each in files]
    if settings.as_json:
        print(json.dumps(results, indent=1))
    else:
        print_table(results)


def _run_comparison(comparison: Comparison) -> None:
    read: dict[Any, Any] = {}
    prompts = [read_inputs(entry.decode, entry.method, read) for entry in comparison.entries]
    say(f"comparing {', '.join(entry.name for entry in comparison.entries)}")

    from valuetree.comparing import compare
    from valuetree.metrics.table import print_table

    results = compare(comparison, prompts)
    if is_main():
        print_table(results)


def _compare(config: Values, flags: Values) -> None:
    _run_comparison(plan_comparison(values_for("compare", config), flags))


def _run(config: Values, flags: Values) -> None:
    trainings, comparison = plan_run(config, flags)
    run_trainings(trainings)
    _run_comparison(comparison)


def _prompts(config: Values, flags: Values) -> None:
    settings = PromptsSettings.parse(layered(values_for("prompts", config), flags))

    from valuetree.prompt_sets import build_prompt_sets

    for path, count in build_prompt_sets(settings).items():
        print(f"{count:>7} {printable(path)}")


def _report(config: Values, flags: Values) -> None:
    from valuetree.metrics.report import write_report

    print(printable(str(write_report(Path(flags["dir"])))))


def _ab_sheet(config: Values, flags: Values) -> None:
    from valuetree.metrics.sheets import write_sheet

    first, second = (read_generations(Path(flags.pop(name))) for name in ("first", "second"))
    settings = SheetSettings.parse(flags)
    count = write_sheet(
        first, second, Path(settings.output), Path(settings.key), settings.limit, settings.seed, settings.overwrite
    )
    say(f"wrote {count} pairs to {settings.output}; keep {settings.key} from the raters")


def _ab_results(config: Values, flags: Values) -> None:
    from valuetree.metrics.sheets import print_verdict, read_sheets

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
    "ab-sheet": Command(_ab_sheet, [SheetSettings]),
    "ab-results": Command(_ab_results, summary="Read filled A/B sheets into win, tie and loss rates."),
}


def build_parser() -> Parser:
    parser = Parser(prog="valuetree", description="Train with PPO, keep the critic, and search with it while decoding.")
    parser.add_argument("--version", action="version", version=f"valuetree {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    made = {}
    for name, command in COMMANDS.items():
        summary = command.summary or command.settings[0].__doc__
        made[name] = own = choices.add_parser(
            name, help=summary, description=summary, usage="%(prog)s [options]", allow_abbrev=False
        )
        if name in KEYS:
            own.add_argument("--config", metavar="NAME|FILE", help=f"A YAML file or a preset: {', '.join(presets())}.")
        add_settings(own, command.settings, KEYS.get(name, SheetSettings.options()))
        if DecodeSettings in command.settings:
            add_method_settings(own)
    made["evaluate"].add_argument("files", nargs="+", metavar="FILE")
    made["report"].add_argument("dir", metavar="DIR")
    made["ab-sheet"].add_argument("first", metavar="FIRST.jsonl")
    made["ab-sheet"].add_argument("second", metavar="SECOND.jsonl")
    made["ab-results"].add_argument("sheets", nargs="+", metavar="SHEET.csv")
    made["ab-results"].add_argument("--key", required=True, help="The key that ab-sheet wrote.")
    made["ab-results"].add_argument("--json", action="store_true", help="Print JSON.")
    return parser


def _terminate(number: int, frame: Any) -> None:
    raise Stopped(signal.Signals(number))


def main(arguments: Sequence[str] | None = None) -> int:
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        known, unknown = build_parser().parse_known_args(
            with_underscores(sys.argv[1:] if arguments is None else arguments)
        )
        flags = vars(known)
        name, config = flags.pop("command"), flags.pop("config", None)
        if unknown:
            Settings.refuse_unknown([unknown[0].lstrip("-").partition("=")[0]], KEYS.get(name, ()), f"{name}: ")
            raise ValuetreeError(f"{name}: unexpected argument {unknown[0]}")
        tune_allocator()
        COMMANDS[name].run(load_config(config) if config else {}, flags)
    except BrokenPipeError:  # As in `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValuetreeError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        say(f"stopped: {str(stop) or 'what was saved is intact'}")
        return 128 + getattr(stop, "cause", signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
