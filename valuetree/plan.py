"""From settings and prompts to jobs that are ready to run, and from their samples to rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from valuetree import defaults
from valuetree.config.needs import check_needs, check_size
from valuetree.config.settings import GenerationSettings
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.cut_off import Ending, warn_if_cut_off
from valuetree.decode.jobs import Finished, Job, JobSettings, Roles
from valuetree.decode.logits_processor import Guidance
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Sample
from valuetree.decode.policies.proxy import CANDIDATES
from valuetree.decode.policies.remote.pieces import text_task
from valuetree.decode.policies.remote.policy import RemotePolicy
from valuetree.decode.prefix import Task
from valuetree.decode.queries import BlockQuery, OptionsQuery
from valuetree.decode.scoring import RewardScorer
from valuetree.decode.tasks import end_tokens, reward_input, to_tasks
from valuetree.errors import ValuetreeError, out_of_memory
from valuetree.loader import stored_scale
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.console import progress, say
from valuetree.runtime.processes import World
from valuetree.runtime.settings import MAX_TOKENS
from valuetree.session import Session

Row = dict[str, Any]
"""A sample, with the keys of a generations file."""

_CALIBRATION_EPISODES = 64
_MEMORY_REMEDY = "lower --batch_size or --kv_budget_gb"


@dataclass(frozen=True)
class Plan:
    """One decoding, with every input checked and every default filled in."""

    session: Session
    generation: GenerationSettings
    tasks: list[Task]
    settings: JobSettings
    fingerprints: dict[str, str]
    """Of the weights and the reward that the method uses."""

    def rows(self, wanted: Iterable[tuple[int, Sequence[int]]], label: str) -> Iterator[Row]:
        """Decode these samples of these prompts. Rows come as they finish."""
        jobs = []
        for index, samples in wanted:
            recorded = 0 if index < self.generation.trees else None
            jobs.append(Job(self.settings, index, self.tasks[index], samples, recorded))
        total = sum(len(job.samples) for job in jobs)
        endings: list[Ending] = []
        with progress(label, total) as advance, out_of_memory(_MEMORY_REMEDY):
            for finished in self.session.engine.finished(jobs, advance):
                endings.append((finished.job.task, finished.reason))
                yield self._row(finished)
        self._warn_if_cut_off(endings)

    def all_rows(self, world: World, label: str) -> list[Row]:
        """Every row, in order, in every process."""
        samples = range(self.generation.samples)
        wanted = world.shard([(index, samples) for index in range(len(self.tasks))])
        shards = world.each(lambda: list(self.rows(wanted, label)))
        rows = [row for shard in shards for row in shard]
        return sorted(rows, key=lambda row: (row["index"], row["sample"]))

    def stream(self, end: str = "") -> Iterator[str]:
        """The first prompt's first completion, in pieces, as the method decides them.

        `end` follows it, so that a warning does not land on the text's own line.
        """
        job = Job(self.settings, 0, self.tasks[0], streams=True)
        with out_of_memory(_MEMORY_REMEDY):
            reason = yield from self.session.engine.text(job)
        if end:
            yield end
        self._warn_if_cut_off([(job.task, reason)])

    def _warn_if_cut_off(self, endings: Sequence[Ending]) -> None:
        """Once for each limit, since a sweep or a program decodes many times with one session."""
        limit = self.generation.max_new_tokens
        warned = self.session.warned_limits
        if not self.generation.ban_eos and limit not in warned and warn_if_cut_off(endings):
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
        rounded = {key: round(value, 5) for key, value in tree.items() if key != "children"}
        text = self.session.loader.tokenization.spell(tree["token"])
        children = [self._spelt(child) for child in tree.get("children", [])]
        return rounded | {"text": text, "children": children}


def plan_decoding(
    session: Session, prompts: Sequence[Prompt], method: Method, generation: GenerationSettings
) -> Plan:
    """Load what the method needs, and refuse whatever cannot run, before any work."""
    loader = session.loader
    check_size(len(prompts), generation.samples)
    check_needs(loader.settings, method, loader.checkpoint, loader.proxy_checkpoint, loader.given)
    with session.lock:
        generation = defaults.generation_defaults(generation, loader)
        defaults.warn_of_length(generation, loader)
        method = defaults.method_defaults(method, loader)
        roles = _roles(session, method, generation)
        mix = defaults.mix_for(method, generation, loader, roles.critic) if roles.critic else None
        generation = generation.model_copy(update={"mix": mix})
        readers = _readers(session, method)
        tasks = _tasks(session, prompts, generation, readers, method)
        kl_coef, gamma = defaults.kl_price_and_discount(method, mix, loader)
        settings = JobSettings(
            method,
            roles,
            seed=generation.seed,
            banned=_banned(session, tasks, generation, readers),
            mix=mix,
            kl_coef=kl_coef,
            gamma=gamma,
            measures_kl=generation.kl,
            batch_size=generation.batch_size,
            kv_budget_gb=generation.kv_budget_gb,
        )
        if loader.connection:
            settings = _for_server(loader.connection.policy, settings, tasks)
        fingerprints = {role: session.fingerprint(role, name) for role, name in readers.items()}
        if "token head" in method.needs() and roles.critic:
            session.require_token_head(roles.critic)
            fingerprints["token head"] = session.fingerprint("token head")
        if "reward" in method.needs():
            settings = _with_reward(session, settings, tasks)
            fingerprints["reward"] = f"{loader.reward.name} {loader.reward.fingerprint}"
    return Plan(session, generation, tasks, settings, fingerprints)


def guidance_for(session: Session, settings: Mapping[str, Any]) -> Guidance:
    """`guided`'s settings, with `mix` and `proxy_strength`, over the defaults of the runs."""
    loader = session.loader
    general = {key: settings[key] for key in settings.keys() & {"mix", "proxy_strength"}}
    own = {key: value for key, value in settings.items() if key not in general}
    generation = defaults.generation_defaults(GenerationSettings.parse(general), loader)
    method = defaults.method_defaults(Guided.parse(own), loader)
    mix = (
        defaults.mix_for(method, generation, loader, session.critic())
        if loader.has_critic
        else None
    )
    return Guidance(method, mix, generation.proxy_strength or 0.0)


def _for_server(policy: RemotePolicy, settings: JobSettings, tasks: Sequence[Task]) -> JobSettings:
    """Refuse what the server cannot give, and run no more samples than it has room for.

    More would push each other out of its cache, and would all be lost if it died.
    """
    query, texts = settings.method.asks()
    if settings.roles.policy is not policy:  # A proxy asks only for the likeliest tokens.
        if not isinstance(query, OptionsQuery):
            query = OptionsQuery(query.params.top_k if isinstance(query, BlockQuery) else 0)
        query = OptionsQuery(query.k if query.before_proxy else max(query.k, CANDIDATES))
    policy.check([query] if query else [], tasks, settings.banned)
    room = max(1, policy.endpoint.concurrency // texts)
    return replace(
        settings,
        batch_size=min(settings.batch_size, room),
        measures_kl=settings.measures_kl and policy.can_measure_kl(),
    )


def _roles(session: Session, method: Method, generation: GenerationSettings) -> Roles:
    needs = method.needs()
    policy = session.policy(generation.proxy_strength or 0.0)
    if "logits" in needs - policy.abilities:
        raise ValuetreeError("this method looks inside the model, which this policy does not allow")
    roles = Roles(policy)
    if "critic" in needs:
        roles = replace(roles, critic=session.critic())
    if "reference" in needs:
        roles = replace(roles, reference=session.local_policy("reference"))
    if "amateur" in needs:
        name = getattr(method, "amateur", None)
        amateur = session.local_policy("amateur", name, _amateur_skips_the_prompt(method))
        roles = replace(roles, amateur=amateur)
    if generation.kl and session.loader.is_trained:
        roles = replace(roles, untrained=session.local_policy("untrained"))
    return roles


def _amateur_skips_the_prompt(method: Method) -> bool:
    return getattr(method, "amateur_context", None) == "last-token"


def _readers(session: Session, method: Method) -> dict[str, str | None]:
    """The roles whose models read the text, each with its name if it is the amateur."""
    roles = ["policy", *sorted(method.needs() & {"critic", "reference", "amateur"})]
    if not session.loader.checkpoint and "reference" in roles:
        roles.remove("reference")  # That is the policy itself.
    if session.loader.settings.proxy:
        roles += ["proxy", "proxy reference"]
    return {role: getattr(method, role, None) if role == "amateur" else None for role in roles}


def _tasks(
    session: Session,
    prompts: Sequence[Prompt],
    generation: GenerationSettings,
    readers: dict[str, str | None],
    method: Method,
) -> list[Task]:
    loader = session.loader
    if generation.prompt_tokens:
        prompts = loader.tokenization.split(prompts, generation.prompt_tokens)
    length = generation.max_new_tokens
    assert length is not None, "the defaults have been filled in"
    chats = as_chats(prompts, generation)
    if loader.gives_only_text:
        return [text_task(chat, length, generation.stop or ()) for chat in chats]
    windows = [
        session.window(role, name=name)
        for role, name in readers.items()
        if session.reads_ids(role) and not (role == "amateur" and _amateur_skips_the_prompt(method))
    ]
    window = min(windows, default=MAX_TOKENS)
    return to_tasks(chats, loader.tokenization, length, generation, window)


def _banned(
    session: Session,
    tasks: Sequence[Task],
    generation: GenerationSettings,
    readers: dict[str, str | None],
) -> frozenset[int]:
    """A larger model may pad its vocabulary with rows that a smaller one could not read."""
    padding = range(0)
    if session.reads_ids("policy"):  # A server's padding is dropped as it comes.
        own = {role: name for role, name in readers.items() if session.reads_ids(role)}
        readable = min(session.vocabulary(role, name) for role, name in own.items())
        padding = range(readable, session.vocabulary("policy"))
    return frozenset([*padding, *(end_tokens(tasks) if generation.ban_eos else ())])


def _with_reward(session: Session, settings: JobSettings, tasks: Sequence[Task]) -> JobSettings:
    loader = session.loader
    needs = settings.method.needs()
    parts = len(loader.reward.parts)
    scale = None
    if "scale" in needs or ("ranking" in needs and parts > 1):
        # Beside a critic, the reward must be on that critic's scale, which may be another run's.
        critic = loader.critic_checkpoint if "critic" in needs else None
        run = critic or loader.checkpoint or loader.proxy_checkpoint
        scale = stored_scale(run, loader.reward) or _calibrate(session, settings, tasks)
    mix = settings.mix if len(settings.mix or ()) == parts else None
    scorer = RewardScorer(loader.reward, scale, mix)
    values = scorer.normalised if "scale" in needs else scorer.raw
    return replace(settings, roles=replace(settings.roles, reward=values, ranking=scorer.ranks))


def _calibrate(session: Session, settings: JobSettings, tasks: Sequence[Task]) -> Scale:
    """A reward that no training has calibrated is calibrated here, under the untrained model."""
    say(f"calibrating the reward on {_CALIBRATION_EPISODES} samples")
    connection = session.loader.connection
    sampling = replace(
        settings,
        method=Sample(),
        roles=Roles(connection.policy if connection else session.local_policy("reference")),
        seed=f"{settings.seed}/calibration",
        measures_kl=False,
    )
    episodes = islice(cycle(tasks), _CALIBRATION_EPISODES)
    jobs = [Job(sampling, number, task) for number, task in enumerate(episodes)]
    with out_of_memory(_MEMORY_REMEDY):
        finished = session.engine.in_order(jobs)
    reward = session.loader.reward
    return Scale.fit(
        reward, reward([reward_input(each.job.task, each.tokens) for each in finished])
    )
