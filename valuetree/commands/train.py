"""`valuetree train`: check the input, load the models, and run the stages."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from valuetree.commands import Values
from valuetree.config.layers import complete, layered, values_for
from valuetree.config.settings import ModelSettings
from valuetree.errors import ValuetreeError, out_of_memory
from valuetree.rewards.specs import load_reward
from valuetree.rewards.weighted_sum import WeightedSum
from valuetree.runtime.console import say, warn
from valuetree.runtime.files import read_json
from valuetree.runtime.settings import show_settings, usual_length
from valuetree.storage.checkpoints import Checkpoint, checkpoints_in, open_checkpoint
from valuetree.storage.runs import LOCK
from valuetree.train.job import TrainingJob, check_job
from valuetree.train.settings import FitSettings, PpoSettings

if TYPE_CHECKING:
    from valuetree.load import Models
    from valuetree.runtime.processes import World
    from valuetree.train.inputs import TrainingInputs

_MEMORY_REMEDY = "lower --batch_size, --max_new_tokens or --lora_r, or use --gradient_checkpointing"


def main(config: Values, flags: Values) -> None:
    """Run the training that the config and the flags describe."""
    run_training(PpoSettings.parse(complete(layered(values_for("train", config), flags))))


def run_training(
    settings: FitSettings, model: Any = None, tokenizer: Any = None, **in_memory: Any
) -> Path:
    """Train, or resume, to the last step, and return the run directory.

    A `model` in memory stands in for `settings.model`. `in_memory` is as `check_job` takes it.
    """
    if model is not None and tokenizer is None:
        raise ValuetreeError("a model in memory needs its tokenizer too")
    job = check_job(settings, **in_memory)
    if settings.critic_run:
        open_checkpoint(settings.critic_run)
    for unused, reason in settings.unused.items():
        warn(f"--{unused} does nothing {reason}")

    from valuetree.runtime.processes import World
    from valuetree.train.loop import train
    from valuetree.train.run import start
    from valuetree.train.stages import stages_of

    world = World(settings.loading.device)
    folder = Path(settings.output_dir)
    with out_of_memory(_MEMORY_REMEDY), world.writing(folder, folder / LOCK):
        latest = open_checkpoint(folder) if settings.resume and checkpoints_in(folder) else None
        settings = _placed(_as_it_was_begun(settings, latest), world, latest)
        name = settings.model and start.surviving_model(settings.model, folder, latest)
        if model is not None:
            name = world.on_main(lambda: start.store_model(model, tokenizer, folder, latest))
        settings = settings.model_copy(update={"model": name})
        # The reward goes first: a checkpoint that is open may be pruned until it has been read.
        reward = load_reward(job.reward, settings.loading)
        second = settings.second_reward
        second_reward = load_reward(second, settings.loading) if second else None
        models = _models(settings, world)
        settings = _as_the_models_need(settings, models, world)
        settings = _with_usual_length(settings, job, models, latest)
        show_settings(settings)
        with start.held_policy(models.runs.policy, folder, world) as policy_folder:
            inputs = _load(settings, job, reward, models, world, latest)
            inputs = replace(inputs, policy_folder=policy_folder, second_reward=second_reward)
            train(stages_of(settings, inputs, world))
    return folder


def _as_it_was_begun(settings: FitSettings, latest: Checkpoint | None) -> FitSettings:
    """Critic steps that have begun keep their target, though a preset may have gained another."""
    if latest is None or (isinstance(settings, PpoSettings) and not latest.manifest.policy_steps):
        return settings
    target = latest.manifest.critic.target
    threshold = latest.manifest.goal_threshold
    if target == "goal" and settings.goal_threshold != threshold:
        raise ValuetreeError(
            f"{settings.output_dir} was trained with a different goal_threshold (was {threshold}): "
            "restore that, or use another --output_dir"
        )
    if settings.critic_target == target:
        return settings
    warn(f"{settings.output_dir} keeps the {target} critic that it began; --overwrite starts anew")
    return settings.model_copy(update={"critic_target": target, "decode_defaults": None})


def _placed(settings: FitSettings, world: "World", latest: Checkpoint | None) -> FitSettings:
    """The settings, with this process's device and a dtype for it. A resumed run keeps its own."""
    stored = read_json(latest.run / "run.json")["identity"] if latest else {}
    loading = world.place(settings.loading, stored.get("dtype"))
    if loading.dtype == "float16":
        raise ValuetreeError(
            "training in float16 overflows: set accelerate's mixed_precision to bf16, "
            "or pass --dtype"
        )
    sharding = f", sharded over {world.size} processes" if world.fsdp else ""
    say(f"training on {loading.device} in {loading.dtype}{sharding}")
    return settings.model_copy(update={"loading": loading})


def _models(settings: FitSettings, world: "World") -> "Models":
    from valuetree.load import Models

    named = {
        "model": settings.model,
        "checkpoint": settings.policy_run,
        "critic": settings.critic_run,
    }
    if world.fsdp:  # The whole model stays on the host, and each process moves only its shard.
        named["device"] = "cpu"
    return Models(ModelSettings.parse(dict(settings.loading) | named))


def _as_the_models_need(settings: FitSettings, models: "Models", world: "World") -> FitSettings:
    """An earlier run decides whether the critic is an adapter, and whether weights are 4-bit."""
    from valuetree.models.loading import adapter_config

    if models.runs.critic:
        is_adapter = adapter_config(str(models.runs.critic.path / "critic")) is not None
        if settings.critic_run and is_adapter != settings.lora:
            raise ValuetreeError(
                f"--critic was trained with --lora {str(is_adapter).lower()}: use the same here"
            )
        settings = settings.model_copy(update={"lora": is_adapter})
    if not models.in_4bit:
        return settings
    if world.fsdp or not settings.lora:
        raise ValuetreeError(
            "--load_in_4bit trains LoRA on whole models: drop it, or FSDP and --lora false"
        )
    loading = settings.loading.model_copy(update={"load_in_4bit": True})
    return settings.model_copy(update={"loading": loading})


def _with_usual_length(
    settings: FitSettings, job: TrainingJob, models: "Models", latest: Checkpoint | None
) -> FitSettings:
    """Unless the length is set, chats get room to end, and a resumed run keeps its own."""
    prompts = [*job.prompts, *job.held_out]
    length = usual_length([prompt.content for prompt in prompts], settings.ban_eos)
    if "max_new_tokens" in settings.model_fields_set or length == settings.max_new_tokens:
        return settings
    if latest:
        length = latest.manifest.max_new_tokens
    else:
        tokenization = models.tokenization
        room = tokenization.window - max(len(tokenization.ids(prompt)) for prompt in prompts)
        length = max(min(length, room), settings.max_new_tokens)
    return settings.model_copy(update={"max_new_tokens": length})


def _load(
    settings: FitSettings,
    job: TrainingJob,
    reward: WeightedSum,
    models: "Models",
    world: "World",
    latest: Checkpoint | None,
) -> "TrainingInputs":
    from valuetree.train.inputs import TrainingInputs
    from valuetree.train.run import start

    inputs = TrainingInputs(
        models.policy_model, models.tokenization, job.prompts, reward, job.held_out
    )
    if models.runs.policy:
        inputs = replace(inputs, kl_coef=models.runs.policy.manifest.kl_coef)
    if models.is_trained and (settings.proxy_for or isinstance(settings, PpoSettings)):
        inputs = replace(inputs, reference=models.reference_model)
    if settings.proxy_for:
        large = models.steered_model(settings.proxy_for, settings.loading.device)
        inputs = replace(inputs, large=large)

    earlier = models.runs.critic
    is_named = bool(settings.critic_run)
    critic_base = None
    if earlier and (is_named or not latest or not start.began_afresh(latest)):
        inherited = start.inherit(earlier, reward, is_named)
        if inherited.critic:
            if models.critic_tokenizer:
                raise ValuetreeError(
                    "--critic has a different tokenizer from the policy: they must share one"
                )
            record = earlier.manifest.critic
            inputs = replace(
                inputs, critic=models.critic_model, critic_record=record, scale=inherited.scale
            )
            critic_base = None if earlier.critic_base == models.base_name else earlier.critic_base

    loaded = (models.base_name, models.reference_name, critic_base)
    names = world.on_main(lambda: start.manifest_names(loaded, Path(settings.output_dir), latest))
    return replace(inputs, names=names)
