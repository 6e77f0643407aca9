"""Between text and token ids."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError, brief
from valuetree.models.structure import window_of
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_TOKENS


class Tokenization:
    """A model's tokenizer, end tokens and window."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.tokenizer = tokenizer
        self.window = window_of(model.config) or MAX_TOKENS
        # Chat models list the tokens that end a turn in their generation config. Nothing else is read from it.
        listed = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self.stop = frozenset(token for token in ends if token is not None and token < self._vocabulary)

    def encode(self, prompt: Prompt, new_tokens: int, window: int | None = None) -> list[int]:
        """The prompt's ids, provided that `new_tokens` more fit the window (a narrower one, if given)."""
        if isinstance(prompt.content, str):
            ids = self.tokenizer(prompt.content, verbose=False).input_ids
        else:
            ids = encode_chat(self.tokenizer, prompt)
        if not ids:
            starts = [token for token in (self.tokenizer.bos_token_id, *sorted(self.stop)) if token is not None]
            if not starts:
                raise ValuetreeError(f"{prompt.where} is empty, and the model has no start token")
            ids = starts[:1]
        window = min(window or self.window, self.window)
        if len(ids) + new_tokens > window:
            raise ValuetreeError(
                f"{prompt.where}: {len(ids)} tokens plus {new_tokens} new ones exceed the model's window of {window}; "
                "shorten it or lower --max_new_tokens"
            )
        if max(ids) >= self._vocabulary:
            raise ValuetreeError(f"{prompt.where}: token {max(ids)} is not in the model; is this its own tokenizer?")
        return ids

    def completion(self, prompt_ids: Sequence[int], tokens: Sequence[int]) -> str:
        """What `tokens` add to the text. Decoded alone, they would lose a SentencePiece model's leading space."""
        if tokens and tokens[-1] in self.stop:
            tokens = tokens[:-1]
        before, whole = self._decode(prompt_ids), self._decode([*prompt_ids, *tokens])
        return whole[len(commonprefix([before, whole])) :]

    def pieces(self, prompt_ids: Sequence[int], tokens: Sequence[int]) -> list[str]:
        """The completion cut into one piece a token. A character split across tokens goes to the last of them."""
        whole = self.completion(prompt_ids, tokens)
        ends = [len(commonprefix([whole, self.completion(prompt_ids, tokens[: i + 1])])) for i in range(len(tokens))]
        return [whole[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def spell(self, token: int) -> str:
        """One token as it reads in mid-text, special ones included."""
        anchor = self.tokenizer(".", add_special_tokens=False).input_ids
        return self.tokenizer.decode([*anchor, token])[len(self.tokenizer.decode(anchor)) :]

    def split(self, texts: Sequence[Prompt], prompt_tokens: int) -> list[Prompt]:
        """Whole texts cut into a prompt of `prompt_tokens` tokens and a reference."""
        prompts = []
        for whole in texts:
            if not isinstance(whole.content, str):
                raise ValuetreeError(f"{whole.where}: --prompt_tokens splits plain text, not chat messages")
            text = whole.content.removeprefix("<|endoftext|>").lstrip()  # Some corpora mark where a text starts.
            spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            cut = max((end for _, end in spans.offset_mapping[:prompt_tokens]), default=0)
            prompts.append(replace(whole, content=text[:cut], reference=text[cut:]))
        if short := [prompt.where for prompt in prompts if not prompt.reference]:
            warn(f"{len(short)} texts end within {prompt_tokens} tokens and have no reference (first: {short[0]})")
        return prompts

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)


def encode_chat(tokenizer: Any, prompt: Prompt) -> list[int]:
    """A chat in the model's template, ready for the assistant to speak, or to go on speaking."""
    from trl import maybe_apply_chat_template

    if not tokenizer.chat_template:
        raise ValuetreeError(f"{prompt.where} is a chat, but the model has no chat template: give plain text")
    try:
        text = maybe_apply_chat_template({"prompt": prompt.content}, tokenizer)["prompt"]
    except Exception as error:
        raise ValuetreeError(f"{prompt.where}: the chat template refuses these messages ({brief(error)})") from error
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
