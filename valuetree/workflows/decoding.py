"""Decoding to a file: sharded among processes, saved row by row, and resumed when run again."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from valuetree.config.settings import DecodeSettings, ModelSettings
from valuetree.decode.methods.registry import identity_of
from valuetree.rewards.specs import runs_code
from valuetree.runtime.console import say
from valuetree.runtime.devices import hardware
from valuetree.runtime.processes import World
from valuetree.storage.journal import Journal
from valuetree.version import __version__
from valuetree.workflows.planning import Plan


def source_of(settings: DecodeSettings, world: World) -> ModelSettings:
    """Which models to load, where, and in what dtype."""
    stored = Journal(Path(settings.output)).stored_dtype(settings.overwrite) if settings.output else None
    return world.place(ModelSettings.pick(settings.model_dump()), stored)


def decode_to_file(settings: DecodeSettings, plan: Plan, world: World, label: str) -> None:
    output = Path(str(settings.output))
    journal, total = Journal(output), len(plan.tasks) * settings.samples
    with world.writing(output, output.with_name(f".{output.name}.lock")):
        identity = _identity(settings, plan)
        opened = world.on_main(lambda: journal.open(identity, total, settings.overwrite))
        if opened is None:
            say(f"{output} is already finished")
            return
        attempt, done = opened
        if done:
            say(f"resuming {output}: {len(done)} of {total} rows are done")
        missing = [
            (index, [n for n in range(settings.samples) if (index, n) not in done]) for index in range(len(plan.tasks))
        ]

        def work() -> None:
            for row, cost in _with_costs(plan, plan.rows(world.shard([each for each in missing if each[1]]), label)):
                journal.append(attempt, world.rank, row, cost)

        world.each(work)
        world.on_main(lambda: journal.finish(_meta(settings, plan, world) | {"identity": identity}, total))
    say(f"wrote {total} rows to {output}")


def _with_costs(plan: Plan, rows: Iterable[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], dict[str, float]]]:
    """Each row, with what this process has spent so far."""
    reward = plan.session.reward if "reward" in plan.fingerprints else None
    started, reward_rows = time.perf_counter(), reward.rows if reward else 0
    for row in rows:
        cost = {"seconds": time.perf_counter() - started}
        if reward:
            cost["reward"] = reward.rows - reward_rows
        for role, backend in plan.driver.models.backends.items():
            cost[role] = backend.counters.generated - backend.counters.speculative
            cost |= {f"{role}_prefill": backend.counters.prefill, f"{role}_speculative": backend.counters.speculative}
        yield row, cost


def _identity(settings: DecodeSettings, plan: Plan) -> dict[str, Any]:
    """All that decides the rows. Rows of two identities never share a file."""
    prompts = hashlib.sha256()
    for task in plan.tasks:
        prompts.update(
            repr(
                (plan.session.tokenization.undated(task.prompt, task.ids), task.prompt.reference, task.prompt.columns)
            ).encode()
        )
    return {
        "method": identity_of(settings.method),
        **plan.driver.method.model_dump(mode="json", exclude={"amateur"}),
        **plan.generation.model_dump(include={"samples", "max_new_tokens", "ban_eos", "seed", "stop"}),
        "dtype": plan.session.source.dtype,
        "mix": list(plan.generation.mix or ()),
        "prompts": prompts.hexdigest()[:16],
        **{f"{role} weights": fingerprint for role, fingerprint in plan.fingerprints.items()},
    }


def _meta(settings: DecodeSettings, plan: Plan, world: World) -> dict[str, Any]:
    session = plan.session
    reward = settings.reward or (session.manifest.reward if session.manifest else None)
    if reward and not runs_code(reward) and "reward" in plan.fingerprints:
        reward = session.reward.name
    placement = session.source.model_dump(include={"device", "dtype"})
    return {
        "settings": plan.generation.model_dump(exclude={"overwrite"})
        | plan.driver.method.model_dump(mode="json")
        | placement,
        "reward": reward,
        "trained_reward": session.manifest.reward if session.manifest else None,
        "goal_threshold": session.manifest.goal_threshold if session.manifest else None,
        "model": session.base_name,
        "hardware": hardware(session.source),
        "run": str(session.checkpoint.run) if session.checkpoint else None,
        "checkpoint": str(session.checkpoint.path.resolve()) if session.checkpoint else None,
        "versions": {"valuetree": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")},
        "processes": world.size,
    }
