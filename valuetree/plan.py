"""From a decoding and its prompts to jobs that are ready to run, and from their samples to rows."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from valuetree.config.resolve import Decoding, check_mix, resolve
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.candidates import RowRule
from valuetree.decode.critics.reward import RewardScorer
from valuetree.decode.draw_rule import CANDIDATES
from valuetree.decode.engine.jobs import Finished, Job, JobSettings, Roles
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Sample
from valuetree.decode.next_tokens import BlockQuery, OptionsQuery
from valuetree.decode.policies.remote.policy import RemotePolicy
from valuetree.decode.policies.remote.stand_in_tokens import text_task
from valuetree.decode.text.cut_off_warning import Ending, warn_if_cut_off
from valuetree.decode.text.from_prompts import end_tokens, reward_input, to_tasks, with_instructions
from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError, out_of_memory
from valuetree.load import Models
from valuetree.networks import Networks
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.console import progress, say, warn
from valuetree.runtime.processes import World
from valuetree.runtime.settings import TEXT_LENGTH, show_settings, usual_length
from valuetree.storage.checkpoints import Checkpoint

Row = dict[str, Any]
"""A sample, with the keys of a generations file."""

_CALIBRATION_EPISODES = 64
_MEMORY_REMEDY = "lower --batch_size or --kv_budget_gb"


@dataclass(frozen=True)
class Plan:
    """One decoding, with its models loaded and every input checked."""

    networks: Networks
    decoding: Decoding
    tasks: list[Task]
    settings: JobSettings
    fingerprints: dict[str, str]
    """Of the weights and the reward that the method uses."""

    @property
    def models(self) -> Models:
        """The weights, tokenizers and reward behind the networks."""
        return self.networks.models

    def rows(self, wanted: Iterable[tuple[int, Sequence[int]]], label: str) -> Iterator[Row]:
        """Decode these samples of these prompts. Rows come as they finish."""
        jobs = []
        for index, samples in wanted:
            recorded = 0 if index < self.decoding.generation.trees else None
            jobs.append(Job(self.settings, index, self.tasks[index], samples, recorded))
        total = sum(len(job.samples) for job in jobs)
        endings: list[Ending] = []
        with progress(label, total) as advance, out_of_memory(_MEMORY_REMEDY):
            for finished in self.networks.engine.finished(jobs, advance):
                endings.append((finished.job.task, finished.reason))
                yield self._row(finished)
        self._warn_if_cut_off(endings)

    def all_rows(self, world: World, label: str) -> list[Row]:
        """Every row, in order, in every process."""
        samples = range(self.decoding.generation.samples)
        wanted = world.shard([(index, samples) for index in range(len(self.tasks))])
        shards = world.each(lambda: list(self.rows(wanted, label)))
        rows = [row for shard in shards for row in shard]
        return sorted(rows, key=lambda row: (row["index"], row["sample"]))

    def stream(self, end: str = "") -> Generator[str, None, None]:
        """The first prompt's first completion, in pieces, as the method decides them.

        `end` follows it, so that a warning does not land on the text's own line.
        """
        job = Job(self.settings, 0, self.tasks[0], streams=True)
        with out_of_memory(_MEMORY_REMEDY):
            reason = yield from self.networks.engine.text(job)
        if end:
            yield end
        self._warn_if_cut_off([(job.task, reason)])

    def _warn_if_cut_off(self, endings: Sequence[Ending]) -> None:
        """Once for each limit, since a sweep or a program decodes many times with these models."""
        limit = self.decoding.generation.max_new_tokens
        warned = self.networks.warned_limits
        if (
            not self.decoding.generation.ban_eos
            and limit not in warned
            and warn_if_cut_off(endings)
        ):
            warned.add(limit)

    def _row(self, finished: Finished) -> Row:
        task = finished.job.task
        row: Row = {
            "index": finished.job.number,
            "sample": finished.sample,
            "prompt": task.prompt.content,
            "completion": task.completion(finished.tokens),
            "token_ids": finished.tokens,
        }
        if task.prompt.reference is not None:
            row["reference"] = task.prompt.reference
        if task.prompt.columns:
            row["columns"] = task.prompt.columns
        if finished.trees:
            row["trees"] = [self._spelt(tree) for tree in finished.trees]
        if finished.divergence:
            row["kl"], row["kl_is_bound"], row["kl_candidates"] = finished.divergence
        return row

    def _spelt(self, tree: dict[str, Any]) -> dict[str, Any]:
        numbers = tree.keys() - {"children", "terms"}
        rounded = {key: round(tree[key], 5) for key in tree if key in numbers}
        if "terms" in tree:
            rounded["terms"] = {name: round(nats, 5) for name, nats in tree["terms"].items()}
        text = self.models.tokenization.spell(tree["token"])
        children = [self._spelt(child) for child in tree.get("children", [])]
        return rounded | {"text": text, "children": children}


def plan_decoding(
    networks: Networks, decoding: Decoding, prompts: Sequence[Prompt], show: bool = True
) -> Plan:
    """Load what the method needs, and refuse whatever cannot run, before any work."""
    models = networks.models
    decoding = decoding.on(models.runs).for_prompts(prompts)
    if show:
        show_settings(decoding)
    method = decoding.method
    generation = decoding.generation
    models.runs.check(method)
    _warn_of_the_critic(decoding)
    with networks.lock:
        roles = _roles(networks, decoding)
        tasks = _tasks(models, decoding, prompts, roles)
        settings = JobSettings(
            method,
            roles,
            seed=generation.seed,
            banned=_padding(roles).union(end_tokens(tasks) if generation.ban_eos else ()),
            mix=decoding.mix,
            kl_coef=decoding.kl_coef,
            gamma=decoding.gamma,
            measures_kl=generation.kl,
            batch_size=generation.batch_size,
            kv_budget_gb=generation.kv_budget_gb,
        )
        if models.connection:
            settings = _for_server(models.connection.policy, settings, tasks)
        fingerprints = {role: cache.fingerprint for role, cache in roles.caches.items()}
        fingerprints["policy"] = networks.fingerprint("policy")
        if "token head" in method.needs() and roles.critic:
            networks.require_token_head(roles.critic)
            fingerprints["token head"] = networks.fingerprint("token head")
        if "reward" in method.needs():
            settings = _with_reward(networks, settings, tasks)
            fingerprints["reward"] = f"{models.reward.name} {models.reward.fingerprint}"
    return Plan(networks, decoding, tasks, settings, fingerprints)


def guided_rule(
    networks: Networks, flags: Mapping[str, Any], config: Mapping[str, Any] = {}
) -> RowRule:
    """How `guided` steers with these settings, for another program's loop."""
    models = networks.models
    decoding = resolve(flags, {**config, "method": "guided"}, models.runs)
    assert isinstance(decoding.method, Guided)
    if models.runs.has_critic:
        check_mix(decoding.mix, len(networks.critic().weights))
    generation = decoding.generation
    banned = models.tokenization.stop if generation.ban_eos else frozenset()
    return RowRule(decoding.method.rule(), banned, tuple(decoding.strengths.values()), decoding.mix)


def _warn_of_the_critic(decoding: Decoding) -> None:
    needs = decoding.method.needs()
    if "critic" not in needs or decoding.runs.critic is None:
        return
    record = decoding.runs.critic.manifest.critic
    if (decoding.generation.max_new_tokens or 0) > record.max_new_tokens:
        warn(
            f"the critic was trained on {record.max_new_tokens} new tokens, so its values for "
            "longer texts are unreliable"
        )
    if "reference" in needs and not record.includes_kl:
        warn(
            "this critic does not predict the KL still to come, so --kl_term works against what "
            "the policy has learnt: drop it, or use the critic that PPO left"
        )


def _for_server(policy: RemotePolicy, settings: JobSettings, tasks: Sequence[Task]) -> JobSettings:
    """Refuse what the server cannot give, and run no more samples than it has room for.

    More would push each other out of its cache, and would all be lost if it died.
    """
    query, texts = settings.method.asks()
    if settings.roles.policy is not policy:  # A proxy asks only for the likeliest tokens.
        if not isinstance(query, OptionsQuery):
            query = OptionsQuery(query.params.top_k if isinstance(query, BlockQuery) else 0)
        is_exact = isinstance(settings.method, Guided)
        query = OptionsQuery(query.k if is_exact else max(query.k, CANDIDATES))
    policy.check(query, tasks, settings.banned)
    room = max(1, policy.endpoint.concurrency // texts)
    return replace(
        settings,
        batch_size=min(settings.batch_size, room),
        measures_kl=settings.measures_kl and policy.can_measure_kl(),
    )


def _roles(networks: Networks, decoding: Decoding) -> Roles:
    method = decoding.method
    needs = method.needs()
    roles = Roles(networks.policy(decoding))
    if "critic" in needs:
        roles = replace(roles, critic=networks.critic())
        check_mix(decoding.mix, len(networks.critic().weights))
    if "reference" in needs:
        roles = replace(roles, reference=networks.local_policy("reference"))
    if "amateur" in needs:
        name = getattr(method, "amateur", None)
        skips_the_prompt = getattr(method, "amateur_context", None) == "last-token"
        amateur = networks.local_policy("amateur", name, skips_the_prompt)
        roles = replace(roles, amateur=amateur)
    if decoding.generation.kl and networks.models.is_trained:
        roles = replace(roles, untrained=networks.local_policy("untrained"))
    return roles


def _tasks(
    models: Models, decoding: Decoding, prompts: Sequence[Prompt], roles: Roles
) -> list[Task]:
    generation = decoding.generation
    if generation.prompt_tokens:
        prompts = models.tokenization.split(prompts, generation.prompt_tokens)
    chats = as_chats(prompts, generation)
    length = generation.max_new_tokens
    assert length is not None, "`for_prompts` has filled it in"
    if models.gives_only_text:
        return [text_task(chat, length, generation.stop or ()) for chat in chats]

    tokenization = models.tokenization
    window = min([tokenization.window, *(cache.window for cache in roles.readers)])
    least = TEXT_LENGTH if decoding.has_usual_length else length
    tasks = []
    for task in to_tasks(chats, tokenization, least, generation, window):
        task = with_instructions(task, models.settings.instructions, tokenization)
        for ids in task.instructed.values():
            tokenization.check(f"{task.prompt.where}, with its instruction", ids, least, window)
        if decoding.has_usual_length:  # A length that nobody asked for shrinks to fit.
            usual = usual_length([task.prompt.content], generation.ban_eos)
            task = replace(task, max_new_tokens=min(usual, window - task.longest_prompt))
        tasks.append(task)
    for role, spare in models.spare_tokens.items():
        if role in roles.caches:
            _refuse_spare_tokens(tasks, role, spare)
    return tasks


def _refuse_spare_tokens(tasks: Sequence[Task], role: str, spare: Mapping[int, str]) -> None:
    for task in tasks if spare else ():
        for token in spare.keys() & task.ids:
            raise ValuetreeError(
                f"{task.prompt.where} holds the token {spare[token]}, which the {role} does not "
                f"know: use a {role} with the model's own tokenizer"
            )


def _padding(roles: Roles) -> frozenset[int]:
    """A larger model may pad its vocabulary with rows that a smaller one could not read."""
    if "policy" not in roles.caches:  # A server's padding is dropped as it comes.
        return frozenset()
    fewest = min(cache.vocabulary for cache in roles.readers)
    return frozenset(range(fewest, roles.caches["policy"].vocabulary))


def _with_reward(networks: Networks, settings: JobSettings, tasks: Sequence[Task]) -> JobSettings:
    models = networks.models
    needs = settings.method.needs()
    parts = len(models.reward.parts)
    scale = None
    if "scale" in needs or ("ranking" in needs and parts > 1):
        # Beside a critic, the reward must be on that critic's scale, which may be another run's.
        critic = models.runs.critic if "critic" in needs else None
        scale = stored_scale(critic or models.runs.trained, models.reward)
        scale = scale or _calibrate(networks, settings, tasks)
    mix = settings.mix if len(settings.mix or ()) == parts else None
    scorer = RewardScorer(models.reward, scale, mix)
    values = scorer.normalised if "scale" in needs else scorer.raw
    return replace(settings, roles=replace(settings.roles, reward=values, ranking=scorer.ranks))


def stored_scale(checkpoint: Checkpoint | None, reward: WeightedSum) -> Scale | None:
    """The reward's normalisation, if it is the reward that the checkpoint was trained on."""
    if checkpoint is None:
        return None
    manifest = checkpoint.manifest
    same_code = manifest.reward_signature in (None, reward.signature)
    same = same_code and reward.has_parts(manifest.reward_parts)
    return Scale(manifest.reward_parts) if same else None


def _calibrate(networks: Networks, settings: JobSettings, tasks: Sequence[Task]) -> Scale:
    """A reward that no training has calibrated is calibrated here, under the untrained model."""
    say(f"calibrating the reward on {_CALIBRATION_EPISODES} samples")
    models = networks.models
    connection = models.connection
    sampling = replace(
        settings,
        method=Sample(),
        roles=Roles(connection.policy if connection else networks.local_policy("reference")),
        seed=f"{settings.seed}/calibration",
        measures_kl=False,
    )
    episodes = islice(cycle(tasks), _CALIBRATION_EPISODES)
    jobs = [Job(sampling, number, task) for number, task in enumerate(episodes)]
    with out_of_memory(_MEMORY_REMEDY):
        finished = networks.engine.in_order(jobs)
    scores = models.reward([reward_input(each.job.task, each.tokens) for each in finished])
    return Scale.fit(models.reward, scores)
