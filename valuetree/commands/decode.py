"""`valuetree decode`: print completions, or write them to a file that can be resumed."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from valuetree.commands import Values
from valuetree.config.layers import complete, keys_of, layered, values_for
from valuetree.config.needs import check_needs, check_size, critic_run, no_token_head, proxy_run
from valuetree.config.settings import DecodeSettings, ModelSettings, method_only_keys, parse_decode
from valuetree.data.prompts import Prompt, as_text, read_prompts, to_prompt
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import identity_of, method_class
from valuetree.errors import ValuetreeError
from valuetree.report.explain import explain
from valuetree.rewards.specs import terms_to_store
from valuetree.runtime.console import printable, say
from valuetree.runtime.settings import show_settings
from valuetree.storage.checkpoints import Checkpoint, open_checkpoint
from valuetree.storage.generations import read_beside, read_generations
from valuetree.storage.journal import Journal
from valuetree.version import __version__

if TYPE_CHECKING:
    from valuetree.plan import Plan, Row
    from valuetree.runtime.processes import World


class Checked(NamedTuple):
    """A decoding's inputs."""

    settings: DecodeSettings
    method: Method
    prompts: list[Prompt]


def check(config: Values, flags: Values) -> Checked:
    """Resolve the settings, and read the prompts."""
    settings, method = decode_settings(config, flags)
    return Checked(settings, method, read_inputs(settings, method))


def decode_settings(config: Values, flags: Values) -> tuple[DecodeSettings, Method]:
    """The flags over the config. A flag that the method would ignore is an error."""
    settings, method = parse_decode(complete(layered(config_for_method(config, flags), flags)))
    ignores = f"--method {settings.method}, as set, ignores"
    for flag in sorted(flags.keys() & {"critic", "mix"}):
        names_the_model = flag == "critic" and settings.models.critic == settings.models.checkpoint
        if "critic" not in method.needs() and not names_the_model:
            raise ValuetreeError(f"{ignores} --{flag}: drop it")
    if "reward" in flags and "reward" not in method.needs() and not settings.output:
        raise ValuetreeError(f"{ignores} --reward: drop it, or add --guide reward")
    return settings, method


def config_for_method(config: Values, flags: Values) -> Values:
    """The config's `decode` settings, less those that are for another method or for training."""
    values = values_for("decode", config)
    name = flags.get("method", values.get("method"))
    if not name:
        return values
    foreign = method_only_keys()
    if name == values.get("method"):
        foreign &= (keys_of("train") | keys_of("fit-critic")) & config.keys()
        foreign -= (config.get("decode") or {}).keys() & method_class(name).model_fields.keys()
    unused = foreign - method_class(str(name)).model_fields.keys()
    return {key: value for key, value in values.items() if key not in unused}


def read_inputs(
    settings: DecodeSettings,
    method: Method,
    read: dict[Any, list[Prompt]] | None = None,
    planned: Mapping[Path, Checkpoint] = {},
) -> list[Prompt]:
    """The prompts, once all that can be checked without a model has been.

    Calls given one `read` read a file once. `planned` has the runs that do not exist yet.
    """
    check_models(settings.models, method, planned)
    if settings.output:
        output = Path(settings.output)
        if settings.prompts and output.resolve() == Path(settings.prompts).resolve():
            raise ValuetreeError("--output is the prompt file: choose another")
        Journal(output).refuse_to_clobber(settings.overwrite)
    if settings.prompts is None:
        return [to_prompt(("--prompt", {"prompt": settings.prompt}))]
    read = {} if read is None else read
    key = settings.prompts, settings.selection
    if key not in read:
        read[key] = read_prompts(*key)
    check_size(len(read[key]), settings.generation.samples)
    return read[key]


def check_models(
    models: ModelSettings, method: Method, planned: Mapping[Path, Checkpoint] = {}
) -> None:
    """Refuse runs that do not exist, or that lack what the method needs."""

    def to_come(*parts: str | None) -> Checkpoint | None:
        return planned.get(Path(*filter(None, parts)).resolve()) if all(parts) else None

    checkpoint = to_come(models.checkpoint_name)
    if models.checkpoint_name and not checkpoint:
        checkpoint = open_checkpoint(models.checkpoint_name)
    proxy = to_come(models.proxy) or proxy_run(models)
    check_needs(models, method, checkpoint, proxy)
    critic_to_come = to_come(models.critic or models.proxy or models.checkpoint)
    if "critic" in method.needs() and not critic_to_come:
        inside = to_come(models.checkpoint, models.critic) or to_come(models.proxy, models.critic)
        run = None if inside else critic_run(models, checkpoint, proxy)
        lacks_head = run and not (run.path / "critic/heads.safetensors").exists()
        if lacks_head and "token head" in method.needs():
            raise no_token_head(run)
    if models.reward:
        terms_to_store(models.reward)


def run(checked: Checked) -> None:
    """Load the models and decode."""
    from valuetree.loader import ModelLoader
    from valuetree.plan import plan_decoding
    from valuetree.runtime.processes import World
    from valuetree.session import Session

    settings, method, prompts = checked
    show_settings(settings, method)
    world = World(settings.models.device)
    models = placed_models(settings, world)
    say(f"decoding on {models.server or f'{models.device} in {models.dtype}'}")
    generation = settings.generation
    if not settings.output:  # Nothing would show the KL or, without --explain, the trees.
        trees = generation.trees if settings.explain else 0
        generation = generation.model_copy(update={"trees": trees, "kl": False})
    plan = plan_decoding(Session(ModelLoader(models)), prompts, method, generation)
    is_one_text = settings.prompts is None and generation.samples == world.size == 1
    if settings.output:
        decode_to_file(settings, plan, world, settings.method)
        if settings.explain and world.is_main:
            _explain_file(Path(settings.output), generation.samples)
    elif is_one_text and not settings.explain:
        for piece in chain([plan.tasks[0].prompt.text], plan.stream(end="\n")):
            print(_as_lines(piece), end="", flush=True)
    else:
        rows = plan.all_rows(world, settings.method)
        if world.is_main:
            _print_rows(rows, plan, as_json=bool(settings.prompts))


def placed_models(settings: DecodeSettings, world: World) -> ModelSettings:
    """With this process's device, and the dtype of the rows that are already written."""
    journal = Journal(Path(settings.output)) if settings.output else None
    stored = journal.stored_dtype(settings.overwrite) if journal else None
    return world.place(settings.models, stored)


def _explain_file(path: Path, samples: int) -> None:
    read = read_generations(path)
    for index, trees in read_beside(path, "trees").get("trees", {}).items():
        row = read.rows[int(index) * samples]
        explain(row.prompt.text, row.token_ids or [], trees, read.meta["settings"])


def _print_rows(rows: Sequence[Row], plan: Plan, as_json: bool) -> None:
    settings = plan.generation.flat() | plan.settings.method.flat()
    for row in rows:
        if "trees" in row:
            explain(as_text(row["prompt"]), row["token_ids"], row.pop("trees"), settings)
        if as_json:
            print(json.dumps(row, default=str))
        else:
            print(_as_lines(as_text(row["prompt"]) + row["completion"]))


def _as_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def decode_to_file(settings: DecodeSettings, plan: Plan, world: World, label: str) -> None:
    """Rows are shared out among the processes and saved one by one. Those there are kept."""
    output = Path(str(settings.output))
    journal = Journal(output)
    samples = range(plan.generation.samples)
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
            for row, cost in _with_costs(plan, plan.rows(world.shard(missing), label)):
                journal.append(attempt, world.rank, row, cost)

        world.each(work)
        meta = _meta(settings, plan, world) | {"identity": identity}
        world.on_main(lambda: journal.finish(meta, total))
    say(f"wrote {total} {'row' if total == 1 else 'rows'} to {output}")


def _with_costs(plan: Plan, rows: Iterable[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    """Each row, with what this process has spent on the file so far."""
    before = _spent(plan)
    for row in rows:
        yield row, {name: amount - before[name] for name, amount in _spent(plan).items()}


def _spent(plan: Plan) -> dict[str, float]:
    spent = {"seconds": time.perf_counter() - plan.session.engine.engine.measuring_seconds}
    if "reward" in plan.fingerprints:
        spent["reward"] = plan.session.loader.reward.rows
    for role, cache in plan.settings.roles.caches.items():
        spent[role] = cache.counters.generated - cache.counters.speculative
        spent[f"{role}_prefill"] = cache.counters.prefill
        spent[f"{role}_speculative"] = cache.counters.speculative
    return spent


def _identity(settings: DecodeSettings, plan: Plan) -> dict[str, Any]:
    """All that decides the rows. Rows of two identities never share a file."""
    loader = plan.session.loader
    method = plan.settings.method
    prompts = hashlib.sha256()
    for task in plan.tasks:
        read: object = task.prompt.content, task.prompt.template_options
        if not loader.gives_only_text:
            read = loader.tokenization.undated(task.prompt, task.ids)
        prompts.update(repr((read, task.prompt.reference, task.prompt.columns)).encode())
    decisive = {"samples", "max_new_tokens", "ban_eos", "seed", "stop"}
    if loader.settings.proxy:
        decisive.add("proxy_strength")
    identity = {
        "method": identity_of(settings.method),
        **plan.generation.model_dump(include=decisive),
        "dtype": loader.settings.dtype,
        "mix": list(plan.generation.mix or ()),
        "prompts": prompts.hexdigest()[:16],
        **{f"{role} weights": fingerprint for role, fingerprint in plan.fingerprints.items()},
    }
    if "reward" in plan.fingerprints:
        identity["reward dependencies"] = loader.reward.dependencies
    for key, value in method.model_dump(mode="json", exclude={"amateur"}).items():
        identity[f"method's {key}" if key in identity else key] = value
    return identity


def _meta(settings: DecodeSettings, plan: Plan, world: World) -> dict[str, Any]:
    from valuetree.runtime.devices import hardware

    loader = plan.session.loader
    checkpoint = loader.checkpoint
    trained = checkpoint or loader.proxy_checkpoint
    manifest = trained.manifest if trained else None
    reward, terms = (manifest.reward, manifest.reward_terms) if manifest else (None, None)
    if settings.models.reward:
        reward, terms = settings.models.reward, terms_to_store(settings.models.reward)
    resolved = settings.model_copy(
        update={"models": loader.settings, "generation": plan.generation}
    )
    flat = resolved.flat() | plan.settings.method.model_dump(mode="json")
    del flat["overwrite"]
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {
        "settings": flat,
        "reward": reward,
        "reward_terms": terms,
        "trained_reward": manifest.reward if manifest else None,
        "goal_threshold": manifest.goal_threshold if manifest else None,
        "model": loader.base_name,
        "hardware": hardware(loader.settings),
        "run": str(checkpoint.run) if checkpoint else None,
        "checkpoint": str(checkpoint.path.resolve()) if checkpoint else None,
        "versions": {"valuetree": __version__} | libraries,
        "processes": world.size,
    }
