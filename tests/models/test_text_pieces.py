"""Cutting a text into a prompt and what follows it."""

from tests.support import tiny
from valuetree.data.prompts import Prompt
from valuetree.models.tokenization import Tokenization


def test_prompt_plus_completion_is_the_whole_text():
    tokenizer = tiny.sentencepiece_like()
    tokenization = Tokenization(tokenizer, tiny.language_model("llama", vocab_size=len(tokenizer)))
    prompt = tokenization.encode(Prompt("cat"), 1)
    tokens = tokenizer("cat sat €").input_ids[len(prompt) :]
    assert tokenization.completion(prompt, [*tokens, 0]) == " sat €"
    assert tokenization.pieces(prompt, tokens, tokenization.completion(prompt, tokens)) == [
        " sat",
        " ",
        "",
        "",
        "€",
    ]


def test_whole_texts_split_into_prompt_and_reference():
    [prompt] = Tokenization(tiny.tokenizer(), tiny.language_model("gpt2")).split(
        [Prompt("<|endoftext|> the cat sat")], 7
    )
    assert (prompt.content, prompt.reference) == ("the cat", " sat")
