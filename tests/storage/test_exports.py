"""Which files of a folder are a model's own."""

import json

from valuetree.storage.exports import copy_model, forget_local_paths, sizes_in


def test_shards_and_a_models_own_code_are_found_through_what_names_them(tmp_path):
    index = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    wanted = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_mine.Mine"}}),
        "modeling_mine.py": "import torch\nfrom .layers import Block\n",
        "layers.py": "",
        "model.safetensors.index.json": json.dumps(index),
        "part-1.safetensors": "",
        "part-2.safetensors": "",
    }
    others = {"pytorch_model.bin": "", "train.py": "", "optimizer.pt": "", "data.json": ""}
    for name, text in (wanted | others).items():
        (tmp_path / name).write_text(text)
    copy_model(tmp_path, tmp_path / "copy")
    assert sizes_in(tmp_path / "copy").keys() == wanted.keys()


def test_configs_lose_their_paths_and_keep_their_tokens(tmp_path):
    kept = {"eos_token": "/end/", "vision_path": "owner/name"}
    paths = {"vocab_file": "/home/me/vocab.json", "text_config": {"_name_or_path": "secret/base"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(kept | paths))
    forget_local_paths(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == kept | {
        "text_config": {}
    }
