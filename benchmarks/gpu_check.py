"""`make gpu-check`: is valuetree right on this device, and how fast? It downloads nothing."""

import argparse
import json
import logging
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import transformers
from gpu_rightness import Checks, Figures, Skipped
from gpu_speed import SIZES, Speed

from valuetree.runtime.devices import device_of, hardware
from valuetree.runtime.settings import Runtime


def _run(check: Callable[[], Figures]) -> tuple[str, Figures]:
    """Its outcome, which is passed, failed, skipped or measured, and its figures."""
    try:
        figures = check()
    except Skipped as reason:
        return "skipped", {"reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return "failed", {"error": repr(error)}
    if "passed" not in figures:
        return "measured", figures
    return "passed" if figures.pop("passed") else "failed", figures


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="sim is a simulated GPU, for small sizes.")
    parser.add_argument("--size", default="large", choices=SIZES)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    return parser.parse_args()


def main() -> int:
    """Run every check and timing, and exit with 1 if any failed."""
    options = _options()
    if options.device == "sim":
        sys.path.insert(0, str(Path(__file__).parents[1]))
        import_module("tests.support.simdevice")
    runtime = Runtime(device=options.device)
    device = device_of(runtime)
    if device.type == "cpu" and options.device == "auto":
        sys.exit("no GPU was found: check that torch was built for it, or name it with --device")
    logging.getLogger("valuetree").setLevel("WARNING")  # A path that gives way says why.
    transformers.logging.disable_progress_bar()
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    results: Figures = {"device": hardware(runtime), "size": options.size, "versions": versions}
    print(json.dumps(results))
    results["checks"] = {}
    outcomes: dict[str, list[str]] = {"passed": [], "measured": [], "skipped": [], "failed": []}
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(device, Path(folder), all_families=options.size == "large")
        speed = Speed(device, SIZES[options.size], Path(folder))
        for work in (*checks.all(), *speed.all()):
            outcome, figures = _run(work)
            outcomes[outcome].append(work.__name__)
            results["checks"][work.__name__] = figures
            print(f"{work.__name__} {outcome}: {json.dumps(figures)}", flush=True)
    results["table"] = [row._asdict() for row in speed.rows]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results | outcomes, indent=1))
    print(f"\n{speed.table()}\n\nwrote {options.output}")
    for outcome, names in outcomes.items():
        if names:
            print(f"{outcome}: {', '.join(names)}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
