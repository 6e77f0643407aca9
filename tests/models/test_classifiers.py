"""A scorer gives what its own library gives, or is refused by name."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support import tiny
from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError
from valuetree.models.critics import load_critic
from valuetree.models.encoders import SentenceEncoder
from valuetree.models.loading import load_model
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime

TEXTS = ["the cat sat", "we saw"]


def values(spec, texts=TEXTS):
    samples = [RewardInput(Prompt(""), text) for text in texts]
    return [score.value for score in load_reward(spec, Runtime())(samples)]


def logits(model):
    return [model(torch.tensor([tiny.tokenizer()(text).input_ids])).logits[0] for text in TEXTS]


def reward_model(folder, tensors=None, **config):
    auto = transformers.AutoModelForSequenceClassification
    model = tiny.language_model("llama", 0, auto, num_labels=1, tie_word_embeddings=True)
    tiny.save(model, folder)
    weights, stored = folder / "model.safetensors", folder / "config.json"
    save_file(load_file(weights) | (tensors or {}), weights, {"format": "pt"})
    stored.write_text(json.dumps(json.loads(stored.read_text()) | config))
    return [each.item() for each in logits(model)]


@pytest.mark.parametrize("lora", [False, True])
def test_a_token_classifier_is_read_at_its_last_token(tmp_path, lora):
    auto = transformers.AutoModelForTokenClassification
    model = tiny.language_model("llama", 0, auto, pad_token_id=1)
    model.score.bias.data = torch.tensor([0.5, -1.0])
    if lora:
        base = tiny.language_model("llama", pad_token_id=1)
        model.name_or_path = tiny.save(base, tmp_path / "base")
        model.model.load_state_dict(base.model.state_dict())
        config = LoraConfig(task_type="TOKEN_CLS", init_lora_weights=False)
        model = get_peft_model(model, config).eval()
    expected = [each[-1].softmax(0)[1].item() for each in logits(model)]
    folder = tiny.save(model, tmp_path / "steps")
    assert values(f"classifier:{folder}:LABEL_1") == pytest.approx(expected, abs=1e-4)


def test_a_heads_bias_and_stored_scale_count(tmp_path):
    raw = reward_model(tmp_path, {"score.bias": torch.tensor([3.0])}, mean=1.0, std=4.0)
    assert values(f"model:{tmp_path}") == pytest.approx([(x + 2) / 4 for x in raw], abs=1e-4)


@pytest.mark.parametrize("head", ["cls", "revision"])
def test_a_head_does_not_pass_for_a_part_that_reads_no_text(tmp_path, head):
    reward_model(tmp_path, {f"{head}.weight": torch.ones(2)})
    with pytest.raises(ValuetreeError, match="which would go unread"):
        values(f"model:{tmp_path}")


def test_a_scorer_with_more_to_it_is_refused(tmp_path):
    reward_model(tmp_path, {"gating.weight": torch.ones(2)})
    with pytest.raises(ValuetreeError, match=r"gating\.weight, which would go unread"):
        values(f"model:{tmp_path}")
    with pytest.raises(ValuetreeError, match=r"gating\.weight, which would go unread"):
        load_critic(str(tmp_path), Runtime())
    own = {"AutoModelForSequenceClassification": "modeling.Pooled"}
    reward_model(tmp_path, architectures=["Pooled"], auto_map=own)
    with pytest.raises(ValuetreeError, match="is a Pooled, which ships its own code"):
        values(f"model:{tmp_path}")


def test_a_reward_model_as_a_language_model_has_its_head_named(tmp_path, capsys):
    reward_model(tmp_path)
    load_model(str(tmp_path), Runtime())
    assert "score.weight, which go unread" in capsys.readouterr().err


def test_an_encoder_is_no_critic(tmp_path):
    with pytest.raises(ValuetreeError, match="is an encoder"):
        load_critic(tiny.save_bert(tmp_path, ["score"]), Runtime())


def test_a_sentence_encoder_pools_as_it_says_or_is_refused(tmp_path):
    model = tiny.language_model("llama", 0, transformers.AutoModel)
    tiny.save(model, tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    ids = [torch.tensor([tiny.tokenizer()(text).input_ids]) for text in TEXTS]
    expected = torch.cosine_similarity(*(model(each).last_hidden_state[:, -1] for each in ids))
    [cosine], _ = SentenceEncoder(str(tmp_path), Runtime()).cosines([tuple(TEXTS)])
    assert cosine == pytest.approx(expected.item(), abs=1e-4)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(ValuetreeError, match="uses Dense"):
        SentenceEncoder(str(tmp_path), Runtime())


def test_texts_past_the_window_are_counted_aloud(assets, capsys):
    values(f"classifier:{assets.classifier}:positive", ["a " * 40, "b", "c " * 40])
    assert "2 of 3 texts so far were cut to fit the window" in capsys.readouterr().err
