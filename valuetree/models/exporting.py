"""The parts of an export that need transformers: merged weights, and how the policy generates."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import transformers

from valuetree.data.prompts import Prompt
from valuetree.models.adapters import load_lm, merged
from valuetree.models.critics import load_critic, save_critic
from valuetree.models.loading import (
    adapter_config,
    load_generation_config,
    load_model,
    load_model_config,
    load_tokenizer,
    loading,
    quietly,
)
from valuetree.models.tokenization import Tokenization
from valuetree.runtime.settings import Runtime

_A_CHAT = Prompt([{"role": "user", "content": "a"}])


def save_merged_policy(name: str, base: str, runtime: Runtime, folder: Path) -> None:
    """Store the policy as a whole model. `base` is the model under it, if it is an adapter."""
    under = load_model(base, runtime) if adapter_config(name) else None
    model = merged(load_lm(name, runtime, under))
    with quietly():
        model.save_pretrained(folder)


def save_merged_critic(name: str, base: str, runtime: Runtime, folder: Path) -> None:
    """Store the critic as a whole one-label classifier."""
    under = load_model(base, runtime) if adapter_config(name) else None
    critic = load_critic(name, runtime, under)
    save_critic(merged(critic.model), critic.head.weight, folder)


class PlainUse(NamedTuple):
    """What a program must know to run the policy in plain transformers."""

    loader: str = "AutoModelForCausalLM"
    is_chat: bool = False
    adds_tokens: bool = False
    """Whether the tokenizer has more tokens than the whole model has embeddings."""


class StoredPolicy:
    """A policy's tokenizer and configs, without its weights."""

    def __init__(self, whole_model: str, folder: Path, runtime: Runtime) -> None:
        """`folder` has the tokenizer, and a generation config if the policy has its own."""
        self._config = load_model_config(whole_model, runtime)
        self._tokenizer = load_tokenizer(str(folder), runtime)
        with loading(whole_model):
            self._generation = (
                load_generation_config(str(folder))
                or load_generation_config(whole_model)
                or transformers.GenerationConfig.from_model_config(self._config)
            )
        self._embeddings = self._config.get_text_config().vocab_size
        rows = max(self._embeddings, len(self._tokenizer))
        tokenization = Tokenization.from_configs(
            self._tokenizer, self._config, self._generation, rows
        )
        self._text_ends = tokenization.stop
        self._chat_ends = tokenization.stop_after(_A_CHAT, [])

    def were_chats(self, logged_prompts: Iterable[str]) -> bool:
        """A log shows a chat as paragraphs, or in the template if the prompt came that way."""
        turn_ends = self._tokenizer.convert_ids_to_tokens(sorted(self._chat_ends - self._text_ends))
        return any(
            prompt.endswith("\n\n") or any(token in prompt for token in turn_ends)
            for prompt in logged_prompts
        )

    def plain_use(self, is_chat: bool) -> PlainUse:
        """For the example in the model card."""
        is_causal = type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_multimodal = type(self._config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        use = PlainUse(
            is_chat=is_chat and bool(self._tokenizer.chat_template),
            adds_tokens=len(self._tokenizer) > self._embeddings,
        )
        if is_multimodal and not is_causal:
            return use._replace(loader="AutoModelForImageTextToText")
        return use

    def save_generation_config(self, folder: Path, is_chat: bool, ban_eos: bool) -> None:
        """Have `generate` end where valuetree ends, with none of the base model's penalties."""
        own_end = self._tokenizer.eos_token_id
        ends = self._chat_ends if is_chat else self._text_ends
        listed = sorted(ends, key=lambda token: (token != own_end, token))
        config = transformers.GenerationConfig(
            bos_token_id=self._generation.bos_token_id,
            pad_token_id=self._generation.pad_token_id,
            eos_token_id=listed[0] if len(listed) == 1 else listed or None,
        )
        if self._generation.do_sample:
            config.update(do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
        if ban_eos and listed:
            config.suppress_tokens = listed
        with loading(str(folder)):
            config.save_pretrained(folder)
