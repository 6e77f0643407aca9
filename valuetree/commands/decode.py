"""`valuetree decode`: print completions, or write them to a file that can be resumed."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from valuetree.commands import Values
from valuetree.config.layers import values_for_method
from valuetree.config.resolve import Decoding, resolve_command
from valuetree.config.settings import DecodeSettings, ModelSettings
from valuetree.data.prompts import Prompt, as_text, read_prompts, to_prompt
from valuetree.decode.methods.registry import identity_of
from valuetree.errors import ValuetreeError
from valuetree.report.explain import explain
from valuetree.rewards.specs import terms_to_store
from valuetree.runtime.console import printable_lines, say
from valuetree.runtime.settings import show_settings
from valuetree.storage import upgrade
from valuetree.storage.generations import read_beside, read_generations
from valuetree.storage.journal import Journal
from valuetree.version import __version__

if TYPE_CHECKING:
    from valuetree.plan import Plan, Row
    from valuetree.runtime.processes import World


def main(config: Values, flags: Values) -> None:
    """Resolve the settings and read the prompts. Then load the models and decode."""
    settings, decoding = resolve_command(DecodeSettings, flags, values_for_method(config, flags))
    _refuse_ignored_flags(settings, decoding, flags)
    decoding, prompts = check_inputs(settings, decoding, {})

    from valuetree.load import Models
    from valuetree.networks import Networks
    from valuetree.plan import plan_decoding
    from valuetree.runtime.processes import World

    world = World(settings.models.device)
    placed = placed_models(settings, world)
    say(f"decoding on {placed.server or f'{placed.device} in {placed.dtype}'}")
    show_settings(settings, but=ModelSettings.options())
    if not settings.output:  # Nothing would show the KL or, without --explain, the trees.
        unseen = {"kl": False} if settings.explain else {"kl": False, "trees": 0}
        ours = unseen.keys() - decoding.method.options().keys()
        decoding = decoding.with_flags({key: unseen[key] for key in ours})
    plan = plan_decoding(Networks(Models(placed)), decoding, prompts)
    samples = decoding.generation.samples
    if settings.output:
        decode_to_file(settings, plan, world, settings.method)
        if settings.explain and world.is_main:
            _explain_file(Path(settings.output), samples)
    elif settings.prompts is None and samples == world.size == 1 and not settings.explain:
        for piece in chain([plan.tasks[0].prompt.text], plan.stream(end="\n")):
            print(printable_lines(piece), end="", flush=True)
    else:
        rows = plan.all_rows(world, settings.method)
        if world.is_main:
            _print_rows(rows, plan, as_json=bool(settings.prompts))


def _refuse_ignored_flags(settings: DecodeSettings, decoding: Decoding, flags: Values) -> None:
    method = decoding.method
    models = settings.models
    given = flags.keys() - method.options().keys()
    ignores = f"--method {settings.method}, as set, ignores"
    for flag in sorted(given & {"critic", "mix"}):
        names_the_model = flag == "critic" and models.critic == models.checkpoint
        if "critic" not in method.needs() and not names_the_model:
            raise ValuetreeError(f"{ignores} --{flag}: drop it")
    if "reward" in given and "reward" not in method.needs() and not settings.output:
        raise ValuetreeError(f"{ignores} --reward: drop it, or add --guide reward")


def check_inputs(
    settings: DecodeSettings, decoding: Decoding, read: dict[Any, list[Prompt]]
) -> tuple[Decoding, list[Prompt]]:
    """Check all that needs no model. Calls that are given one `read` read a prompt file once."""
    decoding.runs.check(decoding.method)
    if settings.output:
        output = Path(settings.output)
        if settings.prompts and output.resolve() == Path(settings.prompts).resolve():
            raise ValuetreeError("--output is the prompt file: choose another")
        Journal(output).refuse_to_clobber(settings.overwrite)
    key = settings.prompts, settings.selection
    if settings.prompts is None:
        prompts = [to_prompt(("--prompt", {"prompt": settings.prompt}))]
    else:
        prompts = read[key] = read.get(key) or read_prompts(settings.prompts, settings.selection)
    length = decoding.has_usual_length and upgrade.length_to_go_on_at(_begun_with(settings))
    if length:
        decoding = decoding.with_flags({"max_new_tokens": length})
    return decoding.for_prompts(prompts), prompts


def _begun_with(settings: DecodeSettings) -> dict[str, Any]:
    """The identity of the rows that are already written and are to be kept."""
    if not settings.output or settings.overwrite:
        return {}
    return Journal(Path(settings.output)).stored_identity()


def placed_models(settings: DecodeSettings, world: World) -> ModelSettings:
    """With this process's device, and the dtype of the rows that are already written."""
    return world.place(settings.models, _begun_with(settings).get("dtype"))


def _explain_file(path: Path, samples: int) -> None:
    read = read_generations(path)
    for index, trees in read_beside(path, "trees").get("trees", {}).items():
        row = read.rows[int(index) * samples]
        explain(row.prompt.text, row.token_ids or [], trees, read.meta["settings"])


def _print_rows(rows: Sequence[Row], plan: Plan, as_json: bool) -> None:
    settings = plan.decoding.flat()
    for row in rows:
        if "trees" in row:
            explain(as_text(row["prompt"]), row["token_ids"], row.pop("trees"), settings)
        if as_json:
            print(json.dumps(row, default=str))
        else:
            print(printable_lines(as_text(row["prompt"]) + row["completion"]))


def decode_to_file(settings: DecodeSettings, plan: Plan, world: World, label: str) -> None:
    """Rows are shared out among the processes and saved one by one. Those there are kept."""
    output = Path(str(settings.output))
    journal = Journal(output)
    samples = range(plan.decoding.generation.samples)
    total = len(plan.tasks) * len(samples)
    with world.writing(output, output.with_name(f".{output.name}.lock")):
        identity = _identity(settings, plan)
        fields = type(plan.settings.method).model_fields
        defaults = {key: field.default for key, field in fields.items() if key in identity}
        opened = world.on_main(lambda: journal.open(identity, total, settings.overwrite, defaults))
        if opened is None:
            say(f"{output} is already finished")
            return
        attempt, done = opened
        if done:
            say(f"resuming {output}: {len(done)} of {total} rows are done")
        missing = []
        for index in range(len(plan.tasks)):
            own = [sample for sample in samples if (index, sample) not in done]
            missing += [(index, own)] if own else []

        def work() -> None:
            before = _spent(plan)
            for row in plan.rows(world.shard(missing), label):
                cost = {name: amount - before[name] for name, amount in _spent(plan).items()}
                journal.append(attempt, world.rank, row, cost)

        world.each(work)
        meta = _meta(settings, plan, world) | {"identity": identity}
        world.on_main(lambda: journal.finish(meta, total))
    say(f"wrote {total} {'row' if total == 1 else 'rows'} to {output}")


def _spent(plan: Plan) -> dict[str, float]:
    spent = {"seconds": time.perf_counter() - plan.networks.engine.engine.measuring_seconds}
    if "reward" in plan.fingerprints:
        spent["reward"] = plan.models.reward.rows
    for role, cache in plan.settings.roles.caches.items():
        spent[role] = cache.counters.generated - cache.counters.speculative
        spent[f"{role}_prefill"] = cache.counters.prefill
        spent[f"{role}_speculative"] = cache.counters.speculative
    return spent


def _identity(settings: DecodeSettings, plan: Plan) -> dict[str, Any]:
    """All that decides the rows. Rows of two identities never share a file."""
    models = plan.models
    method = plan.settings.method
    prompts = hashlib.sha256()
    for task in plan.tasks:
        read: object = task.prompt.content, task.prompt.template_options
        if not models.gives_only_text:
            read = models.tokenization.undated(task.prompt, task.ids)
        prompts.update(repr((read, task.prompt.reference, task.prompt.columns)).encode())
    decisive = {"samples", "max_new_tokens", "ban_eos", "seed", "stop"}
    identity = {
        "method": identity_of(settings.method),
        **plan.decoding.generation.model_dump(include=decisive),
        "dtype": models.settings.dtype,
        "mix": list(plan.decoding.mix or ()),
        "prompts": prompts.hexdigest()[:16],
        **{f"{role} weights": fingerprint for role, fingerprint in plan.fingerprints.items()},
    }
    if any(task.max_new_tokens != plan.decoding.generation.max_new_tokens for task in plan.tasks):
        identity["lengths"] = "each prompt's usual one"
    if models.settings.proxy:
        identity["proxy_strength"] = plan.decoding.flat()["proxy_strength"]
    if len(plan.decoding.strengths) > 1:
        identity["strengths"] = json.dumps(plan.decoding.strengths)
    if models.settings.instructions:
        identity["instructions"] = models.settings.instructions
    if "reward" in plan.fingerprints:
        identity["reward dependencies"] = models.reward.dependencies
    for key, value in method.model_dump(mode="json", exclude={"amateur"}).items():
        identity[f"method's {key}" if key in identity else key] = value
    if models.connection:
        identity["weights on the server"] = models.connection.weights
    return identity


def _meta(settings: DecodeSettings, plan: Plan, world: World) -> dict[str, Any]:
    from valuetree.runtime.devices import hardware

    models = plan.models
    checkpoint = models.runs.policy
    trained = models.runs.trained
    manifest = trained.manifest if trained else None
    reward, terms = (manifest.reward, manifest.reward_terms) if manifest else (None, None)
    if settings.models.reward:
        reward, terms = settings.models.reward, terms_to_store(settings.models.reward)
    flat = settings.flat() | plan.decoding.flat()
    del flat["overwrite"]
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {
        "settings": flat,
        "reward": reward,
        "reward_terms": terms,
        "trained_reward": manifest.reward if manifest else None,
        "goal_threshold": manifest.goal_threshold if manifest else None,
        "model": models.base_name,
        "hardware": hardware(models.settings),
        "run": str(checkpoint.run) if checkpoint else None,
        "checkpoint": str(checkpoint.path.resolve()) if checkpoint else None,
        "versions": {"valuetree": __version__} | libraries,
        "processes": world.size,
    }
