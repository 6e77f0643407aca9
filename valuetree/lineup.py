"""Models made ready for decoding: from a run, from the hub, or from memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

from valuetree.core.checkpoints import Checkpoint, open_checkpoint
from valuetree.core.codec import Codec
from valuetree.core.console import progress, say, warn
from valuetree.core.critics import Critic, critic_from, load_critic
from valuetree.core.errors import ValuetreeError
from valuetree.core.models import absolute, adapter_config, digest, load_lm, load_model, load_tokenizer, window_of
from valuetree.core.prompts import Prompt
from valuetree.decode.engine import Engine, Job
from valuetree.decode.method import Method
from valuetree.decode.models import Models
from valuetree.decode.network import Network, verified
from valuetree.decode.sample import Sample as Sampling
from valuetree.decode.tree import Node, Task
from valuetree.preflight import check_needs, critic_run
from valuetree.rewards.reward import Reward, Sample, Scale
from valuetree.rewards.specs import load_reward, stored_reward
from valuetree.settings import Generation, Source

_CALIBRATION_EPISODES = 64
_DEFAULT_LENGTH = 20


@dataclass
class Plan:
    """One decoding, with every input checked."""

    method: Method
    generation: Generation
    tasks: list[Task]
    models: Models
    fingerprints: dict[str, str]
    """Of the weights and the reward that the method uses."""


class Lineup:
    """A policy, and whichever of a critic, a reference, an amateur and a reward the methods turn out to need.

    `given` holds objects already in memory, under the names of the settings that they stand in for.
    """

    def __init__(self, source: Source, **given: Any) -> None:
        self.source, self.given = source, {name: value for name, value in given.items() if value is not None}
        self.checkpoint = open_checkpoint(source.checkpoint) if source.checkpoint else None
        self.manifest = self.checkpoint.manifest if self.checkpoint else None
        self._bases: dict[str, Any] = {}
        self._networks: dict[Any, tuple[Network, str]] = {}

    def _base(self, name: str) -> Any:
        """Policy, critic and reference share one copy of the frozen weights."""
        if name not in self._bases:
            self._bases[name] = load_model(name, self.source)
        return self._bases[name]

    def _base_under(self, name: str, checkpoint: Checkpoint | None) -> Any | None:
        if (config := adapter_config(name)) is None:
            return None
        return self._base(
            checkpoint.resolve(checkpoint.manifest.base_model)
            if checkpoint
            else absolute(config.base_model_name_or_path)
        )

    def _language_model(self, name: str, checkpoint: Checkpoint | None = None) -> Any:
        base = self._base_under(name, checkpoint)
        return self._base(name) if base is None else load_lm(name, self.source, base)

    @cached_property
    def policy(self) -> Any:
        if "model" in self.given:
            return self.given["model"]
        if not self.checkpoint:
            return self._language_model(absolute(str(self.source.model)))
        return (
            self._reference()
            if self.source.untrained
            else self._language_model(self.checkpoint.policy, self.checkpoint)
        )

    @cached_property
    def codec(self) -> Codec:
        name = str(self.checkpoint.path / "tokenizer") if self.checkpoint else absolute(str(self.source.model))
        policy = self.policy
        return Codec(self.given.get("tokenizer") or load_tokenizer(name, self.source), policy)

    @property
    def reward_spec(self) -> Any:
        return self.given.get("reward") or self.source.reward

    @cached_property
    def reward(self) -> Reward:
        return load_reward(
            self.reward_spec or stored_reward(self.manifest.reward if self.manifest else None), self.source
        )

    @property
    def has_critic(self) -> bool:
        return bool("critic" in self.given or self.source.critic or self.checkpoint)

    def _critic(self) -> Critic:
        if "critic" in self.given:
            return critic_from(self.given["critic"])
        run = critic_run(self.source, self.checkpoint)
        name = str(run.path / "critic") if run else absolute(str(self.source.critic))
        critic = load_critic(name, self.source, self._base_under(name, run))
        self._check_tokenizer(str(run.path / "tokenizer") if run else name, critic.model, "critic")
        return critic

    def _reference(self) -> Any:
        assert self.checkpoint is not None
        return self._language_model(self.checkpoint.resolve(self.checkpoint.manifest.reference_model), self.checkpoint)

    def _amateur(self, name: str | None) -> Any:
        model = self._language_model(absolute(name)) if name else self.given["amateur"]
        self._check_tokenizer(absolute(name) if name else model.name_or_path, model, "amateur")
        return model

    def _check_tokenizer(self, name: str, model: Any, role: str) -> None:
        """It reads the policy's token ids, so they must mean the same to it. Extra ones do no harm."""
        ours = self.codec.tokenizer.get_vocab()
        if model.get_input_embeddings().weight.shape[0] < min(
            len(ours), self.policy.get_input_embeddings().weight.shape[0]
        ):
            raise ValuetreeError(
                f"the {role} {name} has a smaller vocabulary than the policy: they must share a tokenizer"
            )
        try:
            theirs = load_tokenizer(name, self.source).get_vocab() if name else ours
        except ValuetreeError:
            warn(f"the {role} {name} has no tokenizer, so it is taken to share the policy's")
            return
        if any(theirs.get(token) != number for token, number in ours.items() if number < len(theirs)):
            raise ValuetreeError(f"the {role} {name} has a different tokenizer from the policy: they must share one")

    def network(self, role: str, amateur: str | None = None) -> tuple[Network, str]:
        """The role's network, and a fingerprint of its weights."""
        if (role, amateur) not in self._networks:
            if role == "critic":
                critic = self._critic()
                made = verified(critic.model, critic.head), digest(critic.model, critic.head)
            else:
                model = (
                    self.policy
                    if role == "policy"
                    else self._reference()
                    if role == "reference"
                    else self._amateur(amateur)
                )
                made = verified(model), digest(model)
            self._networks[role, amateur] = made
        return self._networks[role, amateur]

    def plan(self, prompts: Sequence[Prompt], method: Method, generation: Generation) -> Plan:
        check_needs(self.source, method, self.given)
        manifest, needs, codec = self.manifest, method.needs(), self.codec
        length = generation.max_new_tokens or (manifest.max_new_tokens if manifest else _DEFAULT_LENGTH)
        ban_eos = bool(manifest and manifest.ban_eos) if generation.ban_eos is None else generation.ban_eos
        if manifest and length > manifest.max_new_tokens:
            warn(f"the checkpoint was trained on {manifest.max_new_tokens} new tokens; past them its critic guesses")
        if generation.prompt_tokens:
            prompts = codec.split(prompts, generation.prompt_tokens)
        roles = ["policy", *sorted(needs & {"critic", "reference", "amateur"})]
        made = {role: self.network(role, getattr(method, role, None) if role == "amateur" else None) for role in roles}
        networks = {role: network for role, (network, _) in made.items()}
        fingerprints = {role: fingerprint for role, (_, fingerprint) in made.items()}
        if "amateur" in networks:
            networks["amateur"].last_token_only = getattr(method, "amateur_context", None) == "last-token"
        windows = [
            window_of(each.body.config) or codec.window for each in networks.values() if not each.last_token_only
        ]
        tasks = [Task(codec.encode(prompt, length, min(windows)), length, codec.stop, prompt) for prompt in prompts]
        models = Models(**networks, banned=sorted(codec.stop) if ban_eos else [])  # type: ignore[arg-type]
        if manifest:
            models.kl_coef, models.gamma = manifest.kl_coef, manifest.gamma
        if "reward" in needs:
            scale = self._scale(tasks, models, generation) if "scale" in needs else Scale()
            models.reward = lambda nodes: [
                scale(score.value) for score in self.reward(list(map(self._sample_at, nodes)))
            ]
            fingerprints["reward"] = f"{self.reward.name} {self.reward.fingerprint}"
        resolved = generation.model_copy(update={"max_new_tokens": length, "ban_eos": ban_eos})
        return Plan(method, resolved, tasks, models, fingerprints)

    def _sample_at(self, node: Node) -> Sample:
        return self._sample(node.prefix.task, [prefix.token for prefix in node.prefix.generated()])

    def _sample(self, task: Task, tokens: list[int]) -> Sample:
        return Sample(task.prompt, self.codec.completion(task.ids, tokens), tokens)

    def _scale(self, tasks: Sequence[Task], models: Models, generation: Generation) -> Scale:
        """c_puct assumes normalised values, so a reward that training did not calibrate is calibrated here."""
        if self.manifest and self.reward.name == self.manifest.reward:
            return Scale(self.manifest.reward_mean, self.manifest.reward_std)
        say(f"calibrating the reward on {_CALIBRATION_EPISODES} samples")
        jobs = [Job(number, task, [0]) for number, task in enumerate(islice(cycle(tasks), _CALIBRATION_EPISODES))]
        initial = Models(self.network("reference" if self.checkpoint else "policy")[0], banned=models.banned)
        engine = Engine(
            initial, Sampling(), f"{generation.seed}/calibration", generation.batch_size, generation.kv_budget_gb
        )
        samples = [self._sample(jobs[each.number].task, each.tokens) for each in sorted(engine.run(jobs))]
        return Scale.fit([score.value for score in self.reward(samples)])

    def rows(self, plan: Plan, wanted: Iterable[tuple[int, Sequence[int]]], label: str) -> Iterator[dict[str, Any]]:
        """Decode these samples of these prompts. Rows come as they finish."""
        settings, codec = plan.generation, self.codec
        jobs = [
            Job(index, plan.tasks[index], samples, 0 if index < settings.trees else None) for index, samples in wanted
        ]
        engine = Engine(plan.models, plan.method, settings.seed, settings.batch_size, settings.kv_budget_gb)
        with progress(label, sum(len(job.samples) for job in jobs)) as advance:
            for index, sample, tokens, _, trees in engine.run(jobs, advance):
                task = plan.tasks[index]
                row: dict[str, Any] = {"index": index, "sample": sample, "prompt": task.prompt.content}
                row |= {"completion": codec.completion(task.ids, tokens), "token_ids": tokens}
                if task.prompt.reference is not None:
                    row["reference"] = task.prompt.reference
                if task.prompt.columns:
                    row["columns"] = task.prompt.columns
                if trees:
                    row["trees"] = [self._spelt(tree) for tree in trees]
                yield row

    def _spelt(self, tree: dict[str, Any]) -> dict[str, Any]:
        rounded = {key: round(value, 5) for key, value in tree.items() if key != "children"}
        return {
            **rounded,
            "text": self.codec.spell(tree["token"]),
            "children": list(map(self._spelt, tree.get("children", []))),
        }
