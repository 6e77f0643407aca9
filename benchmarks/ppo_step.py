"""Time PPO steps, ours or TRL 1.12's, in a process of their own.

The prompts' token ids come on standard input. Both trainers have a LoRA policy of rank 16 on all
projections, and 64 episodes of 20 tokens, which they learn once in 4 minibatches of 16. TRL's
critic has the same LoRA as ours. Its reward model must share the policy's tokenizer, so it is a
one-label distilgpt2, whose layers are the size of our DistilBERT's.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from itertools import pairwise
from statistics import median
from typing import Any

STEPS = 4  # The first warms up.


def ours(options: argparse.Namespace, prompts: list[list[int]]) -> list[float]:
    """The times at which our steps end, after the time at which the first begins."""
    from sizes import language_model, tokenizer

    from valuetree.data.prompts import from_memory
    from valuetree.models.tokenization import Tokenization
    from valuetree.rewards.specs import load_reward
    from valuetree.runtime.processes import World
    from valuetree.runtime.settings import Loading
    from valuetree.train.calibration import calibrate
    from valuetree.train.inputs import TrainingInputs
    from valuetree.train.loop import take_step
    from valuetree.train.settings import PpoSettings
    from valuetree.train.stages import stages_of

    loading = Loading(device=options.device, dtype=options.dtype)
    settings = PpoSettings(
        output_dir="", prompts=[""], ban_eos=True, loading=loading, calibration_episodes=16
    )
    model = language_model(options.size, options.dtype).to(options.device).requires_grad_(False)
    tokenization = Tokenization(tokenizer(), model)
    inputs = TrainingInputs(
        model,
        tokenization,
        from_memory(map(tokenization.tokenizer.decode, prompts)),
        load_reward("sentiment", loading),
    )
    [stage] = stages_of(settings, inputs, World())
    calibrate(stage)
    ends = [time.perf_counter()]
    for step in range(1, STEPS + 1):
        take_step(stage, step)
        ends.append(time.perf_counter())
    return ends


def trl(options: argparse.Namespace, prompts: list[list[int]]) -> list[float]:
    """The same times for TRL's steps."""
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from sizes import language_model, tokenizer
    from transformers import AutoModelForSequenceClassification, TrainerCallback
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    ends = [time.perf_counter()]

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *arguments: Any, **named: Any) -> None:
            ends.append(time.perf_counter())

    def lora(task: str) -> Any:
        return LoraConfig(
            task_type=task,
            r=16,
            lora_alpha=32,
            target_modules=["c_attn", "c_proj", "c_fc"],
            fan_in_fan_out=True,
        )

    words = tokenizer()
    words.pad_token = words.eos_token
    words.padding_side = "left"
    critic, reward = (
        language_model(size, options.dtype, AutoModelForSequenceClassification, num_labels=1)
        for size in (options.size, "distilgpt2")
    )
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(
            output_dir=folder,
            total_episodes=64 * STEPS,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=4,
            local_rollout_forward_batch_size=64,
            num_ppo_epochs=1,
            response_length=20,
            temperature=1.0,
            num_sample_generations=0,
            gradient_checkpointing=False,
            bf16=options.dtype == "bfloat16",
            use_cpu=options.device == "cpu",
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        policy = language_model(options.size, options.dtype)
        data = Dataset.from_dict({"input_ids": prompts})
        critic = get_peft_model(critic, lora("SEQ_CLS")).get_base_model()
        PPOTrainer(
            config,
            words,
            policy,
            None,
            reward,
            data,
            critic,
            eval_dataset=data,
            callbacks=[Stopwatch()],
            peft_config=lora("CAUSAL_LM"),
        ).train()
    return ends


def main() -> None:
    """Print the median seconds of a step and the peak memory, as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["valuetree", "trl"])
    for name in ("size", "dtype", "device"):
        parser.add_argument(f"--{name}", required=True)
    options = parser.parse_args()
    ends = (trl if options.trainer == "trl" else ours)(options, json.load(sys.stdin))
    if options.device.startswith("cuda"):
        import torch

        peak = torch.cuda.max_memory_allocated()
    else:
        peak = peak_resident_bytes()
    seconds = median(end - start for start, end in pairwise(ends[1:]))
    print(json.dumps({"seconds": seconds, "gb": peak / 2**30}))


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # getrusage would count the parent's memory at the fork too.
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    main()
