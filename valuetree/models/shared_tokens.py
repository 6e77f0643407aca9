"""Whether one model can read the token ids of another."""

from typing import Any

from valuetree.errors import ValuetreeError


class OtherTokenizerError(ValuetreeError):
    """A model cannot read the policy's token ids."""


def spare_tokens(policy: Any, other: Any, rows: int, size: int, who: str) -> dict[int, str]:
    """The policy's added tokens, by id, that another model reads otherwise or not at all.

    `policy` and `other` are tokenizers. The other model has `rows` embeddings, and the policy
    writes the ids below `size`. A difference in any token of ordinary text is an error.
    """
    ours = {number: token for token, number in policy.get_vocab().items()}
    theirs = {number: token for token, number in other.get_vocab().items()}
    differing = {
        number: token
        for number, token in sorted(ours.items())
        if theirs.get(number, token) != token or rows <= number < size
    }
    our_added = policy.added_tokens_decoder
    their_added = other.added_tokens_decoder
    for number, token in differing.items():
        if number not in our_added or (number in theirs and number not in their_added):
            problem = (
                "a smaller vocabulary than" if number >= rows else "a different tokenizer from"
            )
            raise OtherTokenizerError(
                f"{who} has {problem} the policy, whose token {number} is {token}: "
                "they must share a tokenizer"
            )
    return differing
