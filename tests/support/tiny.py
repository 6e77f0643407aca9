"""Tiny random models and tokenizers, and other things that several test files need."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = 0
LETTERS = "abcdefghijklmnopqrstuvwxyz .,:\n"
VOCABULARY = len(LETTERS) + 3
PROMPTS = [
    "the cat",
    "a",
    "it was a dark night",
    "we saw",
    "no, not at all.",
    "she said",
    "one more",
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@cache
def tokenizer(letters=LETTERS):
    """One token a character. As with GPT-2, it has no pad token of its own."""
    vocabulary = {
        token: number for number, token in enumerate(["<eos>", "<end>", "<unk>", *letters])
    }
    inner = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    special = {
        "eos_token": "<eos>",
        "bos_token": "<eos>",
        "unk_token": "<unk>",
        "extra_special_tokens": ["<end>"],
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, **special
    )


def config(kind, **changes):
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    }
    grouped = {"intermediate_size": 24, "num_key_value_heads": 2}
    sliding = {
        **grouped,
        "head_dim": 4,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    own = {
        "gpt2": {},
        "opt": {"ffn_dim": 24, "word_embed_proj_dim": 8, "init_std": 0.3},
        "llama": grouped,
        "qwen2": grouped,
        "qwen3": {**grouped, "head_dim": 8},
        "mistral": {**grouped, "sliding_window": 4},
        "gemma2": {
            **sliding,
            "attn_logit_softcapping": 0.5,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 4,
        },
        "gemma3_text": sliding,
        "gpt_neox": {"intermediate_size": 24},
    }.get(kind, {})
    tokens = {
        "vocab_size": VOCABULARY,
        "bos_token_id": EOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    return transformers.AutoConfig.for_model(
        kind, **{**shape, **tokens, "initializer_range": 0.3, **own, **changes}
    )


def language_model(kind, seed=0, auto=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    return auto.from_config(config(kind, **changes), attn_implementation="eager").eval()


def save(model, folder, with_tokenizer=None):
    model.save_pretrained(folder)
    (with_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)


def save_bert(folder, labels, flip=False, window=24):
    """A scorer whose tokenizer, and window, differ from the policies'."""
    letters = LETTERS[:26]
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{letter}" for letter in letters),
    ]
    own = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    names = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
    shape = {
        "vocab_size": len(tokens),
        "max_position_embeddings": window,
        "intermediate_size": 24,
        "pad_token_id": 0,
    }
    model = language_model(
        "bert", 0, transformers.AutoModelForSequenceClassification, **names, **shape
    )
    if flip:
        model.classifier.weight.data = model.classifier.weight.data.flip(0)
    return save(model, folder, own)


def sentencepiece_like():
    """Drops a text's leading space, and spells unknown characters in bytes."""
    pieces = ["<eos>", "▁", "▁cat", "▁sat", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    spaces = decoders.Replace("▁", " ")
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


def byte_level():
    """As GPT-2's: a token for each byte, and a few merges, of which one straddles characters."""
    merges = [("a", "b"), ("Ġ", "a"), ("æ", "¼"), ("¢", "a")]  # 漢 is æ¼¢.
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


QUICK = {
    "steps": 2,
    "episodes_per_step": 8,
    "max_new_tokens": 5,
    "calibration_episodes": 8,
    "learning_rate": 1e-2,
}


def spaces(completions):
    return [sum(map(text.count, " .,:")) for text in completions]


def vowels(completions, **columns):
    return [sum(letter in "aeiou" for letter in text) for text in completions]
