"""A decoder's critic, put to work outside a decoding."""

from collections.abc import Sequence

from valuetree.config.settings import Generation
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.backends.runner import Runner
from valuetree.decode.methods.guided import Guided
from valuetree.decode.valuing import GuidedLogitsProcessor, token_values
from valuetree.errors import ValuetreeError
from valuetree.models.structure import window_of
from valuetree.runtime.settings import MAX_TOKENS
from valuetree.workflows.bundle import ModelBundle
from valuetree.workflows.planning import with_defaults
from valuetree.workflows.preflight import no_token_head


def _critic(bundle: ModelBundle, mix: Sequence[float] | None) -> Runner:
    if not bundle.has_critic:
        raise ValuetreeError("this decoder has no critic: open a run, or pass critic=")
    return bundle.backend("critic")[0].variant(bundle.critic.mixed(mix) if mix else None)


def values_of(
    bundle: ModelBundle, prompts: Sequence[Prompt], completions: Sequence[str | Sequence[int]], generation: Generation
) -> list[list[float]]:
    if len(prompts) != len(completions):
        raise ValuetreeError(f"there are {len(prompts)} prompts and {len(completions)} completions: give one for each")
    critic, tokenization, texts = _critic(bundle, generation.mix), bundle.tokenization, []
    chats = as_chats(prompts, with_defaults(generation, bundle.manifest))
    for prompt, completion in zip(chats, completions, strict=True):
        ids = tokenization.encode(prompt, 0)
        tokens = tokenization.continuation(prompt, ids, completion) if isinstance(completion, str) else completion
        tokenization.check(prompt.where, [*ids, *tokens], 0, window_of(critic.body.config))
        texts.append((ids, list(map(int, tokens))))
    return list(token_values(critic, texts))


def logits_processor(bundle: ModelBundle, method: Guided, mix: Sequence[float] | None) -> GuidedLogitsProcessor:
    critic, tokenizer = _critic(bundle, mix), bundle.tokenization.tokenizer
    if bundle.critic.token_head is None:
        raise no_token_head(bundle.critic_checkpoint)
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    start, window = next(iter(tokenizer("").input_ids), None), window_of(critic.body.config) or MAX_TOKENS
    return GuidedLogitsProcessor(critic, method.strength, method.branching, pad, start, window)
