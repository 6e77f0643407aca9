"""From settings and prompts to a decoding that is ready to run, and from its samples to rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from valuetree.config.settings import GenerationSettings
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.answers import Models
from valuetree.decode.backends.runner import Runner
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Finished, Job
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.sample import Sample as Sampling
from valuetree.decode.prefix import Prefix, Task
from valuetree.decode.tasks import end_tokens, reward_input, to_tasks
from valuetree.models.structure import digest, window_of
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.console import progress, say, warn
from valuetree.runtime.processes import World
from valuetree.session import Session, stored_scale
from valuetree.storage.checkpoints import Manifest
from valuetree.workflows.preflight import check_needs, check_size, no_token_head

_CALIBRATION_EPISODES = 64
_DEFAULT_LENGTH = 20


@dataclass(frozen=True)
class Plan:
    """One decoding, with every input checked."""

    session: Session
    generation: GenerationSettings
    tasks: list[Task]
    driver: Driver
    fingerprints: dict[str, str]
    """Of the weights and the reward that the method uses."""

    def rows(self, wanted: Iterable[tuple[int, Sequence[int]]], label: str) -> Iterator[dict[str, Any]]:
        """Decode these samples of these prompts. Rows come as they finish."""
        jobs = [Job(n, self.tasks[n], samples, 0 if n < self.generation.trees else None) for n, samples in wanted]
        with progress(label, sum(len(job.samples) for job in jobs)) as advance:
            yield from map(self._row, self.driver.run(jobs, advance))

    def all_rows(self, world: World, label: str) -> list[dict[str, Any]]:
        """Every row, in order, in every process."""
        wanted = world.shard([(index, range(self.generation.samples)) for index in range(len(self.tasks))])
        shards = world.each(lambda: list(self.rows(wanted, label)))
        return sorted((row for shard in shards for row in shard), key=lambda row: (row["index"], row["sample"]))

    def _row(self, finished: Finished) -> dict[str, Any]:
        task = self.tasks[finished.number]
        row: dict[str, Any] = {"index": finished.number, "sample": finished.sample, "prompt": task.prompt.content}
        row["completion"] = task.completion(finished.tokens)
        row["token_ids"] = finished.tokens
        if task.prompt.reference is not None:
            row["reference"] = task.prompt.reference
        if task.prompt.columns:
            row["columns"] = task.prompt.columns
        if finished.trees:
            row["trees"] = [self._spelt(tree) for tree in finished.trees]
        return row

    def _spelt(self, tree: dict[str, Any]) -> dict[str, Any]:
        rounded = {key: round(value, 5) for key, value in tree.items() if key != "children"}
        children = [self._spelt(child) for child in tree.get("children", [])]
        return rounded | {"text": self.session.tokenization.spell(tree["token"]), "children": children}


def plan_decoding(session: Session, prompts: Sequence[Prompt], method: Method, generation: GenerationSettings) -> Plan:
    check_size(len(prompts), generation.samples)
    check_needs(session.source, method, session.checkpoint, session.given)
    generation = with_defaults(generation, session.manifest)
    if "critic" not in method.needs():
        generation = generation.model_copy(update={"mix": None})
    backends, fingerprints = _backends(session, method, generation.mix)
    tasks = _tasks(session.tokenization, prompts, generation, backends.values())
    banned = end_tokens(tasks) if generation.ban_eos else []
    models = Models(**backends, banned=banned)  # type: ignore[arg-type]
    if session.manifest:
        models.kl_coef, models.gamma = session.manifest.kl_coef, session.manifest.gamma
    driver = Driver(models, method, generation.seed, generation.batch_size, generation.kv_budget_gb)
    if "reward" in method.needs():
        scale = None
        if "scale" in method.needs():
            # Beside a critic, the reward must be on that critic's scale, which may be another run's.
            trained = (session.critic_checkpoint if "critic" in backends else None) or session.checkpoint
            scale = stored_scale(trained, session.reward) or _calibrate(session, tasks, driver)
        mix = generation.mix if len(generation.mix or ()) == len(session.reward.parts) else None
        models.reward = partial(_rewards, session, scale, mix)
        fingerprints["reward"] = f"{session.reward.name} {session.reward.fingerprint}"
    return Plan(session, generation, tasks, driver, fingerprints)


def with_defaults(generation: GenerationSettings, manifest: Manifest | None) -> GenerationSettings:
    """What is not given is as the checkpoint was trained."""
    length = generation.max_new_tokens or (manifest.max_new_tokens if manifest else _DEFAULT_LENGTH)
    ban_eos = bool(manifest and manifest.ban_eos) if generation.ban_eos is None else generation.ban_eos
    if manifest and length > manifest.max_new_tokens:
        warn(f"the checkpoint was trained on {manifest.max_new_tokens} new tokens; past them its critic guesses")
    turn = manifest.turn.model_dump(exclude=set(generation.model_dump(exclude_none=True))) if manifest else {}
    return generation.model_copy(update=turn | {"max_new_tokens": length, "ban_eos": ban_eos})


def _backends(
    session: Session, method: Method, mix: Sequence[float] | None
) -> tuple[dict[str, Runner], dict[str, str]]:
    """By role, with their weights' fingerprints."""
    backends, fingerprints = {}, {}
    for role in ["policy", *sorted(method.needs() & {"critic", "reference", "amateur"})]:
        backend, fingerprints[role] = session.backend(role, getattr(method, role, None))
        last_token_only = role == "amateur" and getattr(method, "amateur_context", None) == "last-token"
        backends[role] = backend.variant(
            session.critic.mixed(mix) if mix and role == "critic" else None, last_token_only
        )
    if "token head" in method.needs():
        if session.critic.token_head is None:
            raise no_token_head(session.critic_checkpoint)
        fingerprints["token head"] = digest(session.critic.token_head)
    return backends, fingerprints


def _tasks(
    tokenization: Tokenization, prompts: Sequence[Prompt], generation: GenerationSettings, backends: Iterable[Runner]
) -> list[Task]:
    if generation.prompt_tokens:
        prompts = tokenization.split(prompts, generation.prompt_tokens)
    window = min(window_of(each.body.config) or tokenization.window for each in backends if not each.last_token_only)
    length = generation.max_new_tokens or _DEFAULT_LENGTH
    return to_tasks(as_chats(prompts, generation), tokenization, length, generation, window)


def _rewards(
    session: Session, scale: Scale | None, mix: Sequence[float] | None, prefixes: Sequence[Prefix]
) -> list[float]:
    samples = [reward_input(prefix.task, prefix.tokens()) for prefix in prefixes]
    return [scale.total(score.parts, mix) if scale else score.value for score in session.reward(samples)]


def _calibrate(session: Session, tasks: Sequence[Task], driver: Driver) -> Scale:
    """c_puct assumes normalised values, so a reward that training did not calibrate is calibrated here."""
    say(f"calibrating the reward on {_CALIBRATION_EPISODES} samples")
    jobs = [Job(number, task, [0]) for number, task in enumerate(islice(cycle(tasks), _CALIBRATION_EPISODES))]
    initial = Models(session.backend("reference" if session.checkpoint else "policy")[0], banned=driver.models.banned)
    sampler = replace(driver, models=initial, method=Sampling(), seed=f"{driver.seed}/calibration")
    return Scale.fit(session.reward, [each.score for each in sampler.scored(jobs, session.reward)])
