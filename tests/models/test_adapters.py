"""Adapters as people save them give stock peft's logits, before training and after."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

import valuetree
from tests.support import decoding, plain, tiny
from valuetree.config.settings import ModelSettings
from valuetree.load import Models
from valuetree.models.adapters import load_lm, merged
from valuetree.runtime.settings import Runtime
from valuetree.storage.checkpoints import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = [4, 5, 6]
KINDS = {
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved norm": {"modules_to_save": ["norm"]},
    "embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "biases": {"bias": "all"},
    "trainable tokens": {"trainable_token_indices": [4, 5]},
    "dora": {"use_dora": True},
    "added tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def save_adapter(folder, config, extra_tokens=0):
    model = tiny.language_model("qwen2", tie_word_embeddings=False)
    model.name_or_path = tiny.save(model, folder / "base")
    tokenizer = tiny.tokenizer(tiny.LETTERS + "0123"[:extra_tokens])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return tiny.save(model, folder / "adapter", tokenizer), plain.logits(model.eval(), TEXT)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_survives_training_and_leaves_its_base_alone(kind, tmp_path):
    config = LoraConfig(
        **{"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | KINDS[kind]
    )
    adapter, expected = save_adapter(tmp_path, config, 2 * (kind == "added tokens"))
    base = load_lm(str(tmp_path / "base"), Runtime())
    before = plain.logits(base, TEXT)
    torch.testing.assert_close(
        plain.logits(load_lm(adapter, Runtime(), base), TEXT), expected, atol=1e-5, rtol=0
    )
    assert plain.logits(base, TEXT).equal(before)

    run = valuetree.train_ppo(
        adapter, tiny.PROMPTS, tiny.vowels, tmp_path / "run", **tiny.QUICK | {"learning_rate": 0}
    )
    assert tiny.rows(run / "metrics.jsonl")[-1]["kl"] == pytest.approx(0, abs=1e-4)
    assert decoding.probe(run)[0] == pytest.approx(float(expected.log_softmax(0)[7]), abs=1e-4)
    ours = Models(ModelSettings(checkpoint=str(run))).policy_model
    for model in (ours, AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy)):
        torch.testing.assert_close(plain.logits(model, TEXT), expected, atol=1e-5, rtol=0)


def test_an_adapter_of_another_kind_decodes_and_is_told_to_merge_for_training(tmp_path):
    adapter, expected = save_adapter(tmp_path, IA3Config(task_type="CAUSAL_LM"))
    torch.testing.assert_close(
        plain.logits(load_lm(adapter, Runtime()), TEXT), expected, atol=1e-5, rtol=0
    )
    with pytest.raises(valuetree.ValuetreeError, match="not LoRA"):
        valuetree.train_ppo(adapter, tiny.PROMPTS, tiny.vowels, tmp_path / "run", **tiny.QUICK)


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [4, 5]}, True),
    ],
)
def test_a_merged_model_with_tied_embeddings_gives_the_same(options, stays_tied, tmp_path):
    base = tiny.language_model("llama", tie_word_embeddings=True)
    model = get_peft_model(base, LoraConfig(**options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    expected = plain.logits(model, TEXT)
    merged(model).save_pretrained(tmp_path)
    reloaded = load_lm(str(tmp_path), Runtime())
    torch.testing.assert_close(plain.logits(reloaded, TEXT), expected, atol=1e-4, rtol=0)
    assert stays_tied in (None, reloaded.config.tie_word_embeddings)
    assert plain.logits(model, TEXT).equal(expected)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "aLoRA"),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt-tuning"),
    ],
)
def test_an_adapter_that_needs_pefts_own_forward_pass_is_refused(config, kind, tmp_path):
    model = get_peft_model(tiny.language_model("llama"), config)
    with pytest.raises(valuetree.ValuetreeError, match=kind):
        load_lm(tiny.save(model, tmp_path), Runtime())
    with pytest.raises(valuetree.ValuetreeError, match=kind):
        valuetree.Decoder(model=model, tokenizer=tiny.tokenizer()).decode(["a"], method="greedy")


def test_no_weight_of_an_adapter_goes_unread(tmp_path):
    adapter, _ = save_adapter(tmp_path, LoraConfig(target_modules=["q_proj"]))
    path = f"{adapter}/adapter_model.safetensors"
    more = {key.replace("q_proj", "k_proj"): each + 1 for key, each in load_file(path).items()}
    save_file(load_file(path) | more, path)
    with pytest.raises(valuetree.ValuetreeError, match=r"k_proj.*would go unread"):
        load_lm(adapter, Runtime())


def test_an_adapter_that_matches_nothing_is_an_error(tmp_path):
    adapter, _ = save_adapter(tmp_path, LoraConfig(target_modules=["q_proj"]))
    path = f"{adapter}/adapter_model.safetensors"
    save_file(
        {key.replace("layers", "blocks"): each for key, each in load_file(path).items()}, path
    )
    with pytest.raises(valuetree.ValuetreeError, match="lacks the weights"):
        load_lm(adapter, Runtime())
