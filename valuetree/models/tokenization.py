"""Between text and token ids."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any, Self, cast

from transformers import GenerationConfig

from valuetree.data.chat_templates import apply_template
from valuetree.data.chats import Messages
from valuetree.data.prompts import Prompt
from valuetree.data.text import refuse_half_characters
from valuetree.errors import UnavailableError, ValuetreeError
from valuetree.models.spelling import CONTEXT, Speller
from valuetree.models.structure import input_embeddings, window_of
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_TOKENS


class Tokenization:
    """A model's tokenizer, end tokens and window. Several threads may use it at once."""

    window: int
    size: int
    """The ids from here up are not in the tokenizer, or not in the model."""
    stop: frozenset[int]
    """The tokens that end any text."""
    silent: dict[int, str]
    """The tokens that add no text: special ones with their names, and padding with none."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        generation_config = getattr(model, "generation_config", None)
        self._set_up(tokenizer, model.config, generation_config, len(input_embeddings(model)))

    @classmethod
    def from_configs(
        cls, tokenizer: Any, config: Any, generation_config: Any = None, rows: int | None = None
    ) -> Self:
        """The same, without weights. `rows` is for embeddings that an adapter has resized."""
        generation_config = generation_config or GenerationConfig.from_model_config(config)
        rows = rows or config.get_text_config().vocab_size
        tokenization = cls.__new__(cls)
        tokenization._set_up(tokenizer, config, generation_config, rows)
        return tokenization

    def _set_up(self, tokenizer: Any, config: Any, generation_config: Any, rows: int) -> None:
        self.tokenizer = tokenizer
        self.window = window_of(config) or MAX_TOKENS
        self._rows = rows
        vocabulary = tokenizer.get_vocab()
        self.size = min(max(vocabulary.values()) + 1, rows)
        self._speller = Speller(tokenizer, vocabulary, rows)
        self.silent = self._speller.silent
        # Chat models list the tokens that end a turn here. Nothing else is read from it.
        listed = getattr(generation_config, "eos_token_id", None)
        ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.stop = frozenset(token for token in ends if token is not None and token < rows)
        # A tokenizer's first call turns off any padding and truncation that it was saved with.
        # Later calls change nothing in it, which is why threads can share it.
        self._bare_ids("")

    def encode(self, prompt: Prompt, new_tokens: int, window: int | None = None) -> list[int]:
        """The prompt's ids, provided that `new_tokens` more fit the model's window and `window`."""
        ids = self.ids(prompt)
        self.check(prompt.where, ids, new_tokens, window)
        return ids

    def ids(self, prompt: Prompt) -> list[int]:
        """The prompt's ids, however many they are."""
        return self._ids(prompt) or [self._start_token(prompt)]

    def check(self, where: str, ids: Sequence[int], new_tokens: int, window: int | None) -> None:
        """Refuse ids that the model lacks, or that leave no room for `new_tokens` more."""
        window = min(window or self.window, self.window)
        if len(ids) + new_tokens > window:
            raise ValuetreeError(
                f"{where}: {len(ids)} tokens plus {new_tokens} new ones exceed the model's "
                f"window of {window}; shorten it or lower --max_new_tokens"
            )
        for token in (max(ids), min(ids)):
            if not 0 <= token < self._rows:
                raise ValuetreeError(
                    f"{where}: token {token} is not in the model; is this its own tokenizer?"
                )

    def undated(self, prompt: Prompt, ids: Sequence[int]) -> Sequence[int]:
        """`ids`, but the same on any day, for a resume to compare. Templates may write the date."""
        is_dated = "strftime_now" in str(self.tokenizer.chat_template)
        if isinstance(prompt.content, str) or not is_dated:
            return ids
        template = self.tokenizer.get_chat_template(tools=prompt.template_options.get("tools"))
        template = re.sub(r"strftime_now\s*\(", "(", template)
        options = prompt.template_options | {"chat_template": template}
        return self._ids(replace(prompt, template_options=options))

    def stop_after(self, prompt: Prompt, ids: Sequence[int]) -> frozenset[int]:
        """The tokens that end this prompt's completion.

        A chat also stops at the end of a turn, even if it is given as text already in the template.
        """
        is_chat = not isinstance(prompt.content, str) or not self._turn_end.isdisjoint(ids)
        return self.stop | self._turn_end if is_chat else self.stop

    def warn_of_misread_chats(self, prompts: Sequence[Prompt]) -> None:
        """Name the first prompt that bypasses the template, and the first that holds its answer."""
        marks = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        for prompt in prompts if self.tokenizer.chat_template else ():
            content = prompt.content
            if isinstance(content, str) and not any(mark in content for mark in marks):
                warn(
                    f"{prompt.where} is plain text, so the model's chat template is not used: "
                    "pass --chat, or --chat false"
                )
                break
        for prompt in prompts:
            if prompt.ends_with_assistant:
                warn(
                    f"{prompt.where} ends with the assistant, so the model goes on from there: "
                    "--chat answers afresh"
                )
                break

    def completion(
        self, prompt_ids: Sequence[int], tokens: Sequence[int], ends: Collection[int] | None = None
    ) -> str:
        """The text that `tokens` add to a prompt, less a last token that is among the `ends`."""
        if ends is None:
            ends = self.stop | self._turn_end
        if tokens and tokens[-1] in ends:
            tokens = tokens[:-1]
        return self._speller.added_text(prompt_ids, tokens)

    def continuation(self, prompt: Prompt, prompt_ids: Sequence[int], text: str) -> list[int]:
        """The tokens of `text` after a prompt. Alone, it might gain SentencePiece's first space."""
        refuse_half_characters(text, f"the completion of {prompt.where}")
        context = list(prompt_ids[-CONTEXT:])
        wanted = self._verbatim(context) + text
        ways = list(self._continuations(prompt, prompt_ids, text))
        exact = (tokens for tokens in ways if self._verbatim(context + tokens) == wanted)
        return next(exact, ways[0])

    def pieces(self, prompt_ids: Sequence[int], tokens: Sequence[int], whole: str) -> list[str]:
        """The `whole` completion in one piece a token. A split character goes to its last token."""
        before = list(prompt_ids)
        unsettled: list[int] = []  # The tokens since the last one that ended a character.
        offset = 0  # Where their text starts.
        ends = [0]
        for token in tokens[:-1]:
            unsettled.append(token)
            text = self._speller.added_text(before, unsettled)
            agreed = commonprefix([whole[offset : offset + len(text)], text])
            ends.append(offset + len(agreed))
            if agreed == text or len(unsettled) > CONTEXT:
                before += unsettled
                unsettled = []
                offset = ends[-1]
        pieces = [whole[start:end] for start, end in pairwise([*ends, len(whole)])]
        return pieces[: len(tokens)]

    def spell(self, token: int) -> str:
        """One token as it reads in mid-text, special ones included."""
        if token in self.silent and not self.silent[token]:
            return ""
        anchor = self._bare_ids(".")
        return self.tokenizer.decode([*anchor, token])[len(self.tokenizer.decode(anchor)) :]

    def split(self, texts: Sequence[Prompt], prompt_tokens: int) -> list[Prompt]:
        """Whole texts cut into a prompt of `prompt_tokens` tokens and a reference."""
        prompts = []
        for whole in texts:
            if not isinstance(whole.content, str):
                raise ValuetreeError(
                    f"{whole.where}: --prompt_tokens splits plain text, not chat messages"
                )
            # Some corpora mark where a text starts.
            text = whole.content.removeprefix("<|endoftext|>").lstrip()
            spans = self.tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            ).offset_mapping
            cut = max((end for _, end in spans[:prompt_tokens]), default=0)
            prompts.append(replace(whole, content=text[:cut], reference=text[cut:]))
        short = [prompt.where for prompt in prompts if not prompt.reference]
        if short:
            warn(
                f"{len(short)} texts end within {prompt_tokens} tokens and have no reference "
                f"(first: {short[0]})"
            )
        return prompts

    def _start_token(self, prompt: Prompt) -> int:
        for token in (self.tokenizer.bos_token_id, *sorted(self.stop)):
            if token is not None:
                return token
        raise ValuetreeError(f"{prompt.where} is empty, and the model has no start token")

    @cached_property
    def _turn_end(self) -> frozenset[int]:
        """The added token that the template puts after an answer. A config may not list it."""
        try:
            chat = render_chat(self.tokenizer, Prompt([{"role": "user", "content": "a"}]), "ANSWER")
        except UnavailableError:
            raise
        except ValuetreeError:
            return frozenset()
        added = self.tokenizer.added_tokens_decoder.keys() - {self.tokenizer.unk_token_id}
        for token in self._bare_ids(chat.partition("ANSWER")[2]):
            if self.tokenizer.decode([token]).strip():
                return frozenset({token} & added)
        return frozenset()

    def _ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt.content, str):
            return self._bare_ids(render_chat(self.tokenizer, prompt))
        encoded = self.tokenizer(prompt.content, return_special_tokens_mask=True, verbose=False)
        ids = encoded.input_ids
        added = encoded.special_tokens_mask
        if len(ids) > 1 and added[-1] and ids[-1] in self.stop:
            ids = ids[:-1]  # The tokenizer ends every text, and this one goes on.
        had_its_start_token = added[:2] == [1, 0] and ids[:1] == ids[1:2]
        return ids[1:] if had_its_start_token else ids

    def _continuations(
        self, prompt: Prompt, prompt_ids: Sequence[int], text: str
    ) -> Iterator[list[int]]:
        """Ways to tokenize `text` after the prompt, best first."""
        if isinstance(prompt.content, str):
            whole = self._ids(replace(prompt, content=prompt.content + text))
            yield from _after(prompt_ids, whole)
        yield self._bare_ids(text)
        if not isinstance(prompt.content, str):
            whole = self._bare_ids(render_chat(self.tokenizer, prompt) + text)
            yield from _after(prompt_ids, whole)
        # The text may merge with the prompt's last word. It seldom does with a line break.
        yield from _after(self._bare_ids("\n"), self._bare_ids("\n" + text))

    def _bare_ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _verbatim(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _after(start: Sequence[int], whole: list[int]) -> Iterator[list[int]]:
    """The rest of `whole`, if it begins with `start`."""
    if whole[: len(start)] == list(start):
        yield whole[len(start) :]


def render_chat(
    tokenizer: Any, prompt: Prompt, answer: str | None = None, whose: str = "the model's"
) -> str:
    """A chat in the tokenizer's template, ready for the assistant to speak or to go on speaking.

    With an `answer`, the assistant's turn is finished by it instead.
    """
    if not tokenizer.chat_template:
        raise ValuetreeError(
            f"{prompt.where} is a chat, but the model has no chat template: give plain text, "
            "and pass --chat false if its row has a system or history column"
        )
    messages = list(cast(Messages, prompt.content))
    begun = prompt.ends_with_assistant
    options = dict(prompt.template_options)
    if answer is None:
        options.update(add_generation_prompt=not begun, continue_final_message=begun)
    else:
        last = messages.pop() if begun else {"role": "assistant"}
        messages.append(last | {"content": (last.get("content") or "") + answer})
    return apply_template(tokenizer, messages, options, whose, prompt.where)
