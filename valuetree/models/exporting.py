"""The parts of an export that need transformers: merged weights, and how the policy generates."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from valuetree.data.prompts import Prompt
from valuetree.models.adapters import load_lm, merged
from valuetree.models.critics import load_critic, save_critic
from valuetree.models.loading import (
    adapter_config,
    language_model_class,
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


def prepare_generation(
    whole_model: str,
    folder: Path,
    runtime: Runtime,
    is_chat: bool,
    logged_prompts: Iterable[str],
    ban_eos: bool,
) -> dict[str, Any]:
    """Have `generate` end where valuetree ends, with none of the base model's penalties.

    `folder` has the tokenizer, and a generation config if the policy has its own. The result is
    what a program must know to run the policy in plain transformers.
    """
    config = load_model_config(whole_model, runtime)
    tokenizer = load_tokenizer(str(folder), runtime)
    with loading(whole_model):
        given = load_generation_config(str(folder)) or load_generation_config(whole_model)
        given = given or transformers.GenerationConfig.from_model_config(config)
    embeddings = config.get_text_config().vocab_size
    rows = max(embeddings, len(tokenizer))
    tokenization = Tokenization.from_configs(tokenizer, config, given, rows)
    chat_ends = tokenization.stop_after(_A_CHAT, [])
    turn_ends = tokenizer.convert_ids_to_tokens(sorted(chat_ends - tokenization.stop))
    # A log shows a chat as paragraphs, or in the template if the prompt came that way.
    is_chat = is_chat or any(
        prompt.endswith("\n\n") or any(token in prompt for token in turn_ends)
        for prompt in logged_prompts
    )
    ends = chat_ends if is_chat else tokenization.stop
    listed = sorted(ends, key=lambda token: (token != tokenizer.eos_token_id, token))
    generation = transformers.GenerationConfig(
        bos_token_id=given.bos_token_id,
        pad_token_id=given.pad_token_id,
        eos_token_id=listed[0] if len(listed) == 1 else listed or None,
        suppress_tokens=listed if ban_eos and listed else None,
    )
    if given.do_sample:
        generation.update(do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
    generation.save_pretrained(folder)
    return {
        "loader": language_model_class(config).__name__,
        "is_chat": is_chat and bool(tokenizer.chat_template),
        "adds_tokens": len(tokenizer) > embeddings,
    }
