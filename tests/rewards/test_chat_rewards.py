"""Reward models that read chats."""

import copy
import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import valuetree
from tests.support import tiny
from valuetree.data.prompts import from_memory
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime

QUESTION, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}


def with_template(template):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("lora", [False, True])
def test_a_chat_reward_model_that_names_no_labels_scores_the_whole_conversation(tmp_path, lora):
    model = tiny.language_model(
        "llama", 0, transformers.AutoModelForSequenceClassification, num_labels=1
    )
    if lora:
        model.name_or_path = tiny.save(tiny.language_model("llama"), tmp_path / "base")
        model.model.load_state_dict(tiny.language_model("llama").model.state_dict())
        model = get_peft_model(
            model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        ).eval()
    folder = tiny.save(model, tmp_path / "scorer")
    if not lora:
        config = json.loads((tmp_path / "scorer/config.json").read_text())
        del config["id2label"], config["label2id"]
        (tmp_path / "scorer/config.json").write_text(json.dumps(config))
    [score] = load_reward(f"model:{folder}", Runtime())(
        [RewardInput(*from_memory([[QUESTION]]), "yo")]
    )
    ids = tiny.tokenizer()("user: hi<end>assistant: yo<end>").input_ids
    assert score.value == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_a_reward_models_template_that_refuses_gives_one_line(tmp_path):
    model = tiny.language_model(
        "llama", 0, transformers.AutoModelForSequenceClassification, num_labels=1
    )
    folder = tiny.save(model, tmp_path, with_template("{{ raise_exception('no system role') }}"))
    with pytest.raises(valuetree.ValuetreeError, match=r"chat template refuses.*no system role"):
        load_reward(f"model:{folder}", Runtime())([RewardInput(*from_memory([[QUESTION]]), "yo")])
