"""The model families that are held to their own forward passes, each tiny and random."""

import copy

import torch
import transformers

from tests.support import tiny

GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2}
HEADS = GROUPED | {"head_dim": 8}
SLIDING = HEADS | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
HYBRID = HEADS | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 1.0,
    "mrope_section": [2, 1, 1],
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.0],
    "long_factor": [3.0, 5.0],
}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "hc_count": 2,
    "hc_lowrank": 4,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}

TREE = {
    **{
        kind: {}
        for kind in [
            "gpt2",
            "opt",
            "llama",
            "qwen2",
            "qwen3",
            "mistral",
            "gemma2",
            "gemma3_text",
            "gpt_neox",
        ]
    },
    **{kind: GROUPED for kind in ("olmo2", "phi3", "starcoder2", "smollm3", "cohere")},  # noqa: C420
    "gemma": HEADS,
    "phi": {"intermediate_size": 32},
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "mixtral": GROUPED | LOCAL,
    "qwen3_moe": HEADS | EXPERTS,
    "gemma3": SLIDING,
    "mistral3": HEADS,
    "gpt_oss": SLIDING | LOCAL,
}
STOCK = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 3},
    "stablelm": GROUPED,
    "bloom": {},
    "falcon": {},
    "llama4_text": HEADS
    | LOCAL
    | {
        "intermediate_size_mlp": 32,
        "attention_chunk_size": 4,
        "no_rope_layers": [1, 0],
        "floor_scale": 14,
    },
    "phi3 longrope": GROUPED
    | {"original_max_position_embeddings": 12, "rope_parameters": LONGROPE},
    "qwen3_next": HYBRID | SHARED,
    "qwen3_5_text": HYBRID | {"rope_parameters": MROPE},
    "qwen3_5_moe_text": HYBRID | SHARED | {"rope_parameters": MROPE},
    "qwen4_text": HYBRID | INDEXER | {"rope_parameters": MROPE},
    "olmo_hybrid": HYBRID,
    "granitemoehybrid": GROUPED
    | LOCAL
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "falcon_h1": GROUPED | MAMBA | {"mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "nemotron_h": HEADS
    | {
        "hybrid_override_pattern": "M*-",
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "mamba2": {"num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "qwen3_5": HYBRID | {"rope_parameters": MROPE},
}
WRAPPERS = {
    "gemma3": ("gemma3_text", VISION | {"image_size": 8, "patch_size": 4}),
    "mistral3": (
        "mistral",
        VISION | {"model_type": "pixtral", "head_dim": 4, "image_size": 8, "patch_size": 4},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "hidden_size": 8,
            "intermediate_size": 8,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    ),
}
ALL = TREE | STOCK


def build(family):
    kind, changes = family.split()[0], copy.deepcopy(ALL[family])
    if kind not in WRAPPERS:
        return tiny.language_model(kind, **changes)
    text, vision = WRAPPERS[kind]
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny.config(text, **changes).to_dict(), vision_config=dict(vision)
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    ).eval()
