"""From a JSON schema to a matcher, by which llguidance says what tokens may come next."""

from functools import cache, partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from valuetree.serve.schemas import ApiError, Json

# Given free rein over whitespace, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LAYOUT |= {"whitespace_pattern": None, "lenient": False}


class JsonGrammars:
    """For one model, whose logits have `width` columns."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        self._tokens = cache(partial(_tokens, tokenizer, width))

    def matcher(self, schema: Json, ends: frozenset[int]) -> LLMatcher:
        """At the start of a text, which one of the `ends` follows."""
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
            matcher = LLMatcher(self._tokens(ends), grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise ApiError(
                f"response_format cannot be followed: {error}", "response_format"
            ) from None
        return matcher


def _tokens(tokenizer: Any, width: int, ends: frozenset[int]) -> LLTokenizer:
    return from_tokenizer(tokenizer, max(width, len(tokenizer)), sorted(ends) or None)
