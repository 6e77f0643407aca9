"""Between text and token ids."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any, Self, cast

from transformers import GenerationConfig

from valuetree.data.prompts import Messages, Prompt
from valuetree.errors import ValuetreeError, brief
from valuetree.models.structure import input_embeddings, window_of
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_TOKENS

_CONTEXT = 12  # Tokens before it that can bear on how a token is spelt.


class Tokenization:
    """A model's tokenizer, end tokens and window."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        rows = input_embeddings(model).shape[0]
        self._set_up(tokenizer, model.config, getattr(model, "generation_config", None), rows)

    @classmethod
    def from_configs(cls, tokenizer: Any, config: Any, generation_config: Any = None) -> Self:
        """The same, without the model's weights."""
        tokenization = cls.__new__(cls)
        generation_config = generation_config or GenerationConfig.from_model_config(config)
        rows = config.get_text_config().vocab_size
        tokenization._set_up(tokenizer, config, generation_config, rows)
        return tokenization

    def _set_up(self, tokenizer: Any, config: Any, generation_config: Any, rows: int) -> None:
        self.tokenizer = tokenizer
        self.window = window_of(config) or MAX_TOKENS
        self._vocabulary = rows
        self.size = min(max(tokenizer.get_vocab().values()) + 1, rows)
        listed = getattr(generation_config, "eos_token_id", None)
        ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.stop = frozenset(token for token in ends if token is not None and token < rows)

    def encode(self, prompt: Prompt, new_tokens: int, window: int | None = None) -> list[int]:
        """The prompt's ids, provided that `new_tokens` more fit the window (a narrower one, if given)."""
        ids = self._ids(prompt)
        if not ids:
            starts = [token for token in (self.tokenizer.bos_token_id, *sorted(self.stop)) if token is not None]
            if not starts:
                raise ValuetreeError(f"{prompt.where} is empty, and the model has no start token")
            ids = starts[:1]
        self.check(prompt.where, ids, new_tokens, window)
        return ids

    def check(self, where: str, ids: Sequence[int], new_tokens: int, window: int | None) -> None:
        window = min(window or self.window, self.window)
        if len(ids) + new_tokens > window:
            raise ValuetreeError(
                f"{where}: {len(ids)} tokens plus {new_tokens} new ones exceed the model's window of {window}; "
                "shorten it or lower --max_new_tokens"
            )
        if max(ids) >= self._vocabulary:
            raise ValuetreeError(f"{where}: token {max(ids)} is not in the model; is this its own tokenizer?")

    def undated(self, prompt: Prompt, ids: Sequence[int]) -> Sequence[int]:
        """`ids`, but the same on any day, for a resume to compare. Some templates write today's date."""
        if isinstance(prompt.content, str) or "strftime_now" not in str(self.tokenizer.chat_template):
            return ids
        template = self.tokenizer.get_chat_template(tools=prompt.template_options.get("tools"))
        options = prompt.template_options | {"chat_template": re.sub(r"strftime_now\s*\(", "(", template)}
        return self._ids(replace(prompt, template_options=options))

    def stop_after(self, prompt: Prompt, ids: Sequence[int]) -> frozenset[int]:
        """A chat also stops at the end of a turn, whether it is given as messages or already in the template."""
        is_chat = not isinstance(prompt.content, str) or not self._turn_end.isdisjoint(ids)
        return self.stop | self._turn_end if is_chat else self.stop

    def warn_of_misread_chats(self, prompts: Sequence[Prompt]) -> None:
        marks = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        plain = (
            each
            for each in prompts
            if isinstance(each.content, str) and not any(mark in each.content for mark in marks)
        )
        first = next(plain, None) if self.tokenizer.chat_template else None
        if first:
            warn(f"{first.where} is plain text, so the model's chat template is not used: pass --chat, or --chat false")
        first = next((each for each in prompts if each.ends_with_assistant), None)
        if first:
            warn(f"{first.where} ends with the assistant, so the model goes on from there: --chat answers afresh")

    @cached_property
    def _turn_end(self) -> frozenset[int]:
        """The added token that the template puts after an answer. A config may not list it."""
        with suppress(ValuetreeError):
            chat = render_chat(self.tokenizer, Prompt([{"role": "user", "content": "a"}]), "ANSWER")
            after, added = chat.partition("ANSWER")[2], self.tokenizer.added_tokens_decoder.keys()
            for token in self.tokenizer(after, add_special_tokens=False).input_ids:
                if self.tokenizer.decode([token]).strip():
                    return frozenset({token} & added - {self.tokenizer.unk_token_id})
        return frozenset()

    def _ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt.content, str):
            return self.tokenizer(
                render_chat(self.tokenizer, prompt), add_special_tokens=False, verbose=False
            ).input_ids
        encoded = self.tokenizer(prompt.content, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded.input_ids, encoded.special_tokens_mask
        if len(ids) > 1 and added[-1] and ids[-1] in self.stop:  # The tokenizer ends every text, and this one goes on.
            ids = ids[:-1]
        return ids[1:] if added[:2] == [1, 0] and ids[:1] == ids[1:2] else ids  # It may have its start token already.

    def completion(self, prompt_ids: Sequence[int], tokens: Sequence[int]) -> str:
        """What `tokens` add to the text. Decoded alone, they would lose a SentencePiece model's leading space."""
        if tokens and (tokens[-1] in self.stop or tokens[-1] in self._turn_end):
            tokens = tokens[:-1]
        before, whole = self._decode(prompt_ids), self._decode([*prompt_ids, *tokens])
        return whole[len(commonprefix([before, whole])) :]

    def continuation(self, prompt: Prompt, prompt_ids: Sequence[int], text: str) -> list[int]:
        """The tokens of `text` after a prompt. Alone, it might gain a SentencePiece model's leading space."""
        if isinstance(prompt.content, str):
            whole = self._ids(replace(prompt, content=prompt.content + text))
            if whole[: len(prompt_ids)] == list(prompt_ids):
                return whole[len(prompt_ids) :]
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def pieces(self, prompt_ids: Sequence[int], tokens: Sequence[int], whole: str) -> list[str]:
        """The `whole` completion in one piece a token. A character split across tokens goes to the last of them."""
        ids, ends = [*prompt_ids, *tokens], [0]
        first, offset = len(prompt_ids), 0  # The token, and the character, after the last whole piece.
        for last in range(len(prompt_ids) + 1, len(ids)):
            text = self.completion(ids[max(first - _CONTEXT, 0) : first], ids[first:last])
            ends.append(offset + len(commonprefix([whole[offset : offset + len(text)], text])))
            if ends[-1] == offset + len(text) or last - first > _CONTEXT:
                first, offset = last, ends[-1]
        return [whole[start:end] for start, end in pairwise([*ends, len(whole)])][: len(tokens)]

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


def render_chat(tokenizer: Any, prompt: Prompt, answer: str | None = None, whose: str = "the model's") -> str:
    """A chat in the tokenizer's template: ready for the assistant to speak or go on speaking, or ended by `answer`."""
    if not tokenizer.chat_template:
        raise ValuetreeError(f"{prompt.where} is a chat, but the model has no chat template: give plain text")
    messages = list(cast(Messages, prompt.content))
    begun = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not begun, "continue_final_message": begun}
    if answer is not None:
        opening = messages.pop()["content"] if begun else ""
        messages, options = [*messages, {"role": "assistant", "content": opening + answer}], {}
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **{**prompt.template_options, **options})
    except Exception as error:
        raise ValuetreeError(
            f"{prompt.where}: {whose} chat template refuses these messages ({brief(error)})"
        ) from error
