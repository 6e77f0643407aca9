"""A decoder's critic, put to work outside a decoding."""

from collections.abc import Sequence

from valuetree.config.settings import GenerationSettings
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.backends.runner import Runner
from valuetree.decode.methods.guided import Guided
from valuetree.decode.valuing import GuidedLogitsProcessor, token_values
from valuetree.errors import ValuetreeError
from valuetree.models.structure import window_of
from valuetree.runtime.settings import MAX_TOKENS
from valuetree.session import Session
from valuetree.workflows.planning import with_defaults
from valuetree.workflows.preflight import no_token_head


def _critic(session: Session, mix: Sequence[float] | None) -> Runner:
    if not session.has_critic:
        raise ValuetreeError("this decoder has no critic: open a run, or pass critic=")
    return session.backend("critic")[0].variant(session.critic.mixed(mix) if mix else None)


def values_of(
    session: Session, prompts: Sequence[Prompt], completions: Sequence[str | Sequence[int]], generation: GenerationSettings
) -> list[list[float]]:
    if len(prompts) != len(completions):
        raise ValuetreeError(f"there are {len(prompts)} prompts and {len(completions)} completions: give one for each")
    critic, tokenization, texts = _critic(session, generation.mix), session.tokenization, []
    chats = as_chats(prompts, with_defaults(generation, session.manifest))
    for prompt, completion in zip(chats, completions, strict=True):
        ids = tokenization.encode(prompt, 0)
        tokens = tokenization.continuation(prompt, ids, completion) if isinstance(completion, str) else completion
        tokenization.check(prompt.where, [*ids, *tokens], 0, window_of(critic.body.config))
        texts.append((ids, list(map(int, tokens))))
    return list(token_values(critic, texts))


def logits_processor(session: Session, method: Guided, mix: Sequence[float] | None) -> GuidedLogitsProcessor:
    critic, tokenizer = _critic(session, mix), session.tokenization.tokenizer
    if session.critic.token_head is None:
        raise no_token_head(session.critic_checkpoint)
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    start, window = next(iter(tokenizer("").input_ids), None), window_of(critic.body.config) or MAX_TOKENS
    return GuidedLogitsProcessor(critic, method.strength, method.branching, pad, start, window)
