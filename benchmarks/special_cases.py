"""What each special case of valuetree/models/cpu.py saves, on a job that it was made for."""

import argparse
from unittest.mock import patch

from bench import Bench

from valuetree.data.prompts import from_memory
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Sample
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime


def packed_weights(bench: Bench) -> list[float]:
    """Search on 64 prompts: its seconds with the special case, and without."""
    with patch("valuetree.models.inference.speed_up"):
        plain = Bench(bench.options)
    return bench.race(
        packed=lambda: bench.decode(Mcts(), bench.prompts[:64]),
        unpacked=lambda: plain.decode(Mcts(), bench.prompts[:64]),
    )


def attention_in_place(bench: Bench) -> list[float]:
    """The same for sampling 128 tokens after 32 prompts."""

    def sample() -> None:
        bench.decode(Sample(top_k=50), bench.prompts[:32], tokens=128)

    def gather() -> None:
        with patch("valuetree.decode.backends.host_passes.reads_in_place", return_value=False):
            sample()

    return bench.race(in_place=sample, gathered=gather)


def narrowed_classifier(bench: Bench) -> list[float]:
    """The same for scoring 192 texts for sentiment."""
    runtime = Runtime(device="cpu")
    narrowed = load_reward("sentiment:positive", runtime)
    with patch("valuetree.rewards.classifier.narrow_last_layer"):
        whole = load_reward("sentiment:positive", runtime)
    texts = bench.tokenizer.batch_decode(bench.prompts)
    pairs = zip(from_memory(texts[:192]), reversed(texts), strict=False)
    samples = [RewardInput(prompt, f" {text}") for prompt, text in pairs]

    def score_narrowed() -> None:
        narrowed(samples)

    def score_whole() -> None:
        whole(samples)

    return bench.race(narrowed=score_narrowed, whole=score_whole)


def main() -> None:
    """Print each job's time with the special case, over its time without."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="runs/demo")
    parser.add_argument("--prompts", default="demo:test/negative")
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(device="cpu", dtype="float32", kv_budget_gb=6)
    bench = Bench(parser.parse_args())
    bench.decode(Mcts(), bench.prompts[:4], tokens=2)
    for case in (packed_weights, attention_in_place, narrowed_classifier):
        special, plain = case(bench)
        print(f"{case.__name__:<24}{special / plain:6.2f}", flush=True)


if __name__ == "__main__":
    main()
