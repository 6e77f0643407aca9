"""`valuetree decode`: shared among processes, saved row by row, and resumed when run again."""

import hashlib
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from valuetree import __version__
from valuetree.core.console import say
from valuetree.core.generations import Journal
from valuetree.core.processes import World
from valuetree.core.prompts import Prompt
from valuetree.decode.method import Method
from valuetree.lineup import Lineup, Plan
from valuetree.rewards.specs import runs_code
from valuetree.settings import DecodeSettings


def decode_rows(
    settings: DecodeSettings, method: Method, prompts: Sequence[Prompt], world: World
) -> list[dict[str, Any]]:
    """All rows, in order, with nothing written."""
    lineup = Lineup(world.place(settings))
    plan = lineup.plan(
        prompts, method, settings.model_copy(update={"trees": settings.trees if settings.explain else 0})
    )
    wanted = world.share([(index, range(settings.samples)) for index in range(len(prompts))])
    shares = world.each(lambda: list(lineup.rows(plan, wanted, settings.method)))
    return sorted((row for share in shares for row in share), key=lambda row: (row["index"], row["sample"]))


def decode_to_file(
    settings: DecodeSettings, method: Method, prompts: Sequence[Prompt], world: World, lineup: Lineup, label: str
) -> Plan:
    output = Path(str(settings.output))
    journal, total = Journal(output), len(prompts) * settings.samples
    with world.writing(output, output.with_name(f".{output.name}.lock")):
        plan = lineup.plan(prompts, method, settings)
        identity = _identity(settings, plan)
        opened = world.on_main(lambda: journal.open(identity, total, settings.overwrite))
        if opened is None:
            say(f"{output} is already finished")
            return plan
        attempt, done = opened
        if done:
            say(f"resuming {output}: {len(done)} of {total} rows are done")
        missing = [
            (index, [n for n in range(settings.samples) if (index, n) not in done]) for index in range(len(prompts))
        ]

        def work() -> None:
            reward = lineup.reward if "reward" in plan.fingerprints else None
            started, reward_rows = time.perf_counter(), reward.rows if reward else 0
            for row in lineup.rows(plan, world.share([each for each in missing if each[1]]), label):
                cost = {
                    "seconds": time.perf_counter() - started,
                    **({"reward": reward.rows - reward_rows} if reward else {}),
                }
                for name, network in plan.models.networks.items():
                    cost |= {name: network.rows - network.speculative_rows, f"{name}_prefill": network.prefill_rows}
                    cost[f"{name}_speculative"] = network.speculative_rows
                journal.append(attempt, world.rank, row, cost)

        world.each(work)
        world.on_main(lambda: journal.finish(_meta(settings, plan, lineup, world) | {"identity": identity}, total))
    say(f"wrote {total} rows to {output}")
    return plan


def _identity(settings: DecodeSettings, plan: Plan) -> dict[str, Any]:
    """All that decides the rows. Rows of two identities never share a file."""
    prompts = hashlib.sha256()
    for task in plan.tasks:
        prompts.update(repr((task.ids, task.prompt.reference, task.prompt.columns)).encode())
    return {
        "method": settings.method,
        **plan.method.model_dump(exclude={"amateur"}),
        **plan.generation.model_dump(include={"samples", "max_new_tokens", "ban_eos", "seed", "dtype"}),
        "prompts": prompts.hexdigest()[:16],
        **{f"{role} weights": fingerprint for role, fingerprint in plan.fingerprints.items()},
    }


def _meta(settings: DecodeSettings, plan: Plan, lineup: Lineup, world: World) -> dict[str, Any]:
    reward = settings.reward or (lineup.manifest.reward if lineup.manifest else None)
    if reward and not runs_code(reward) and "reward" in plan.fingerprints:
        reward = lineup.reward.name
    return {
        "settings": plan.generation.model_dump(exclude={"overwrite"}) | plan.method.model_dump(),
        "reward": reward,
        "run": str(lineup.checkpoint.run) if lineup.checkpoint else None,
        "versions": {"valuetree": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")},
        "processes": world.size,
    }
