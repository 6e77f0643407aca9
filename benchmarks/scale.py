"""How decoding scales: with the number of prompts, with the batch size, and to long texts on a wide vocabulary."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def decode(output: Path, *flags: Any) -> tuple[float, float, list[str]]:
    """Seconds of decoding, the process's peak memory in GB, and the rows."""
    command = [sys.executable, "-m", "valuetree", "decode", "--output", str(output), *map(str, flags)]
    _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    seconds = json.loads(Path(f"{output}.meta.json").read_text())["seconds"]
    return seconds, usage.ru_maxrss / 2 ** (20 if sys.platform == "linux" else 30), output.read_text().splitlines()


def make_wide_models(folder: Path) -> None:
    import transformers
    from sizes import tokenizer

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=150_000, max_position_embeddings=4096, num_labels=1, **shape)
    transformers.set_seed(0)
    for name, kind in (
        ("policy", transformers.LlamaForCausalLM),
        ("critic", transformers.LlamaForSequenceClassification),
    ):
        kind(config).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    (folder / "long.txt").write_text("".join(f"{word}{' word' * 1999}\n" for word in ("A", "The")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="runs/demo")
    parser.add_argument("--make_wide_models", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make_wide_models:  # In a process of its own, or its memory would count towards each child's peak.
        make_wide_models(options.make_wide_models)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        search = ["--checkpoint", options.checkpoint, "--prompts", "demo:train/positive", "--method", "mcts"]
        search += ["--simulations", "10", "--max_new_tokens", "10"]
        few = decode(folder / "few.jsonl", *search, "--limit", 32, "--batch_size", 32)
        many = decode(folder / "many.jsonl", *search, "--limit", 320, "--batch_size", 32)
        print(f"320 prompts / 32: time {many[0] / few[0]:.1f}, peak memory {many[1] / few[1]:.2f}")
        wider = decode(folder / "wider.jsonl", *search, "--limit", 320)
        print(f"rows equal at batch sizes 32 and 256: {sum(map(str.__eq__, many[2], wider[2]))} of {len(wider[2])}")

        subprocess.run([sys.executable, __file__, "--make_wide_models", folder], check=True, capture_output=True)
        search = ["--model", folder / "policy", "--critic", folder / "critic", "--prompts", folder / "long.txt"]
        search += ["--method", "mcts", "--ban_eos", "--kv_budget_gb", 0.05]
        _, floor, _ = decode(folder / "start.jsonl", *search, "--max_new_tokens", 1, "--limit", 1)
        seconds, peak, _ = decode(folder / "long.jsonl", *search, "--max_new_tokens", 512)
        print(f"150,000 tokens of vocabulary, 2 x (2,000 + 512) tokens, KV budget 0.05 GB: {seconds:.0f} s, ", end="")
        print(f"peak {peak:.2f} GB against {floor:.2f} GB for one token of one prompt")


if __name__ == "__main__":
    main()
