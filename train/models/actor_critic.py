"""The policy, its reference and the critic, with the optimiser that trains them."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import save_file

from valuetree.decode.backends.choose import verified
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Proxy
from valuetree.errors import ValuetreeError
from valuetree.models.adapters import save_adapter
from valuetree.models.cpu import PackedWeight
from valuetree.models.output_layer import OutputLayer
from valuetree.models.structure import text_config, twin
from valuetree.models.texts import rope_switch
from valuetree.storage.checkpoints import TRAINER_STATE
from valuetree.storage.exports import copy_model
from valuetree.train.inputs import TrainingInputs
from valuetree.train.models.critic import TrainableCritic
from valuetree.train.models.network import Network
from valuetree.train.models.optimizer import Optimizer
from valuetree.train.models.placement import Placement
from valuetree.train.models.policy import LanguageModel
from valuetree.train.models.trainable import trainable_copy
from valuetree.train.rollouts import Environment
from valuetree.train.settings import PpoSettings

# Times the value heads' learning rate: its inputs have unit length, and theirs unit variance.
_TOKEN_HEAD_RATE = 5


class ActorCritic:
    """Every process must call each method. `fit-critic` only samples from its starting model."""

    policy: LanguageModel
    reference: LanguageModel
    """These two are there only if it `has_policy`."""

    def __init__(self, inputs: TrainingInputs, environment: Environment) -> None:
        settings = environment.settings
        world = environment.world
        if world.fsdp and environment.longest_text > rope_switch(text_config(inputs.model)):
            raise ValuetreeError(
                "under FSDP, a longrope model's texts must fit its original window: shorten them"
            )
        self.inputs = inputs
        packed: dict[int, PackedWeight] = {}
        self.placement = placement = Placement(inputs.model, settings, world, packed)
        start = inputs.model
        if inputs.critic:  # It may have another architecture.
            start = inputs.critic.model
            placement = Placement(start, settings, world, packed, inputs.critic)
        network = Network("critic", trainable_copy(start, "critic", settings), placement)
        self.critic = TrainableCritic(network, environment.scale.mix, inputs.critic)

        self.optimizer = optimizer = Optimizer(settings, world)
        rate = settings.head_learning_rate
        optimizer.add("critic", network.model, settings.critic_learning_rate)
        for index, head in enumerate(self.critic.heads):
            optimizer.add(f"head{index or ''}", head, rate, save_buffers=True)
        token_rate = _TOKEN_HEAD_RATE * rate
        optimizer.add("token_head", self.critic.token_head, token_rate, save_buffers=True)

        self.has_policy = isinstance(settings, PpoSettings)
        if isinstance(settings, PpoSettings):
            output = OutputLayer(inputs.model)
            learner = trainable_copy(inputs.model, "policy", settings)
            network = Network("policy", learner, self.placement)
            self.policy = LanguageModel(network, output, environment.banned)
            optimizer.add("policy", learner, settings.learning_rate)
            network = Network("reference", twin(inputs.reference or inputs.model), self.placement)
            self.reference = LanguageModel(network, output, environment.banned)

    def actor(self) -> Policy:
        """What episodes come from: the policy as it is now, or a larger model steered by it."""
        if self.has_policy:
            runner = self.policy.network.runner()
        else:
            runner = self.placement.new_runner(self.placement.on_device(self.inputs.model))
        if self.inputs.large is None:
            return LocalPolicy(runner)
        large, reference = self._around_the_proxy
        proxy = Proxy(LocalPolicy(runner, "proxy"), reference)
        strengths = Strengths(self.placement.settings.steering_strength)
        return ProxyPolicy(large, (proxy,), (strengths,))

    @cached_property
    def _around_the_proxy(self) -> tuple[LocalPolicy, LocalPolicy]:
        """The larger model and the proxy's reference, which never change."""
        loading = self.placement.settings.loading
        large = verified(self.inputs.large, None, loading.backend, cuda_graphs=loading.cuda_graphs)
        start = self.placement.on_device(self.inputs.reference or self.inputs.model)
        return LocalPolicy(large), LocalPolicy(self.placement.new_runner(start), "proxy reference")

    def writer(self) -> Callable[[Path], None]:
        """A function with which the main process fills a checkpoint's folder.

        The optimiser's state goes last, so that the models are on disk even if that fails.
        """
        write_critic = self.critic.writer()
        policy = self.policy.network.whole() if self.has_policy else None
        state = self.optimizer.state()
        tokenizer = self.inputs.tokenization.tokenizer
        # Such an adapter may have added tokens, and stock peft sizes embeddings by a tokenizer.
        holds_more_than_lora = bool(getattr(self.inputs.model, "frozen_tensors", None))

        def write(folder: Path) -> None:
            tokenizer.save_pretrained(folder / "tokenizer")
            write_critic(folder / "critic")
            self._write_policy(policy, folder / "policy")
            for role in ("policy", "critic"):
                if holds_more_than_lora and (folder / role).exists():
                    tokenizer.save_pretrained(folder / role)
            save_file(state, folder / TRAINER_STATE)

        return write

    def _write_policy(self, trained: Any, folder: Path) -> None:
        """A frozen policy is copied if it came from a checkpoint, and is otherwise only named."""
        if isinstance(trained, PeftModel):
            save_adapter(trained, folder, task_type="CAUSAL_LM")
        elif trained is not None:
            trained.save_pretrained(folder)
        elif self.inputs.policy_folder:
            copy_model(self.inputs.policy_folder, folder)
