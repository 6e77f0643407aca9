"""The critic on texts that were written elsewhere."""

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification

import valuetree
from tests.support import tiny
from valuetree.storage.checkpoints import open_checkpoint


def test_values_are_those_of_the_stock_classifier_after_each_token(run):
    stock = AutoPeftModelForSequenceClassification.from_pretrained(
        open_checkpoint(run).path / "critic", num_labels=1
    )
    ids = tiny.tokenizer()("we saw it").input_ids
    expected = [stock(torch.tensor([ids[:end]])).logits.item() for end in range(6, 10)]
    as_text, as_ids, empty = valuetree.Decoder(run).values(["we saw"] * 3, [" it", ids[6:], ""])
    assert as_text == as_ids == pytest.approx(expected, abs=1e-4)
    assert empty == pytest.approx(expected[:1], abs=1e-4)


def test_the_logits_processor_steers_generate_and_pipeline_as_guided_does(run):
    decoder, model = (
        valuetree.Decoder(run),
        AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        open_checkpoint(run).tokenizer, padding_side="left"
    )
    tokenizer.pad_token, settings = (
        tokenizer.eos_token,
        {"strength": 1e6, "branching": 5},
    )  # So the best token wins.
    expected = decoder.generate(tiny.PROMPTS, "guided", ban_eos=True, **settings)
    assert expected != decoder.generate(tiny.PROMPTS, "greedy", ban_eos=True)
    options = {
        "logits_processor": [decoder.logits_processor(**settings)],
        "max_new_tokens": 5,
        "min_new_tokens": 5,
    }
    output = model.generate(**tokenizer(tiny.PROMPTS, padding=True, return_tensors="pt"), **options)
    assert tokenizer.batch_decode(output[:, -5:], skip_special_tokens=True) == expected
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    found = pipeline(
        tiny.PROMPTS[0], return_full_text=False, clean_up_tokenization_spaces=False, **options
    )
    assert found[0]["generated_text"] == expected[0]


def test_a_later_processor_may_change_the_steered_scores(run):
    processor = valuetree.Decoder(run).logits_processor()
    scores = processor(torch.tensor([[4, 5]]), torch.zeros(1, tiny.VOCABULARY))
    assert not scores.is_inference()


def test_the_processor_ignores_padding_with_a_token_that_is_not_the_tokenizers_own_pad(run):
    decoder = valuetree.Decoder(run)
    scores = torch.arange(float(tiny.VOCABULARY))[None]
    alone = decoder.logits_processor(strength=100)(torch.tensor([[4, 5]]), scores)
    for pad in (tiny.EOS, tiny.tokenizer().unk_token_id):
        padded = decoder.logits_processor(strength=100)(torch.tensor([[pad, pad, 4, 5]]), scores)
        torch.testing.assert_close(padded, alone)
