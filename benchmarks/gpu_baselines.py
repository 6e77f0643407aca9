"""transformers' two ways to sample, each timed once it is warm.

Each takes two batches of prompts of one shape: the first warms it, and the second is timed. Every
row gets all of its tokens, at top-k 50.
"""

import time
from math import ceil
from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.utils import WorkloadHints

Batch = list[list[int]]
TOP_K = 50
_PATIENCE_SECONDS = 20


class Timing(NamedTuple):
    """A baseline's seconds, and how it ran."""

    seconds: float
    path: str


def generate(model: Any, batches: list[Batch], tokens: int) -> Timing:
    """`model.generate`, with its own cache."""
    for batch, count in zip(batches, (2, tokens), strict=True):
        started = time.perf_counter()
        ids = torch.tensor(batch, device=model.device)
        settings = {"do_sample": True, "top_k": TOP_K, "pad_token_id": 0}
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **lengths).tolist()
    return Timing(time.perf_counter() - started, f"generate, {model.config._attn_implementation}")


def generate_batch(model: Any, batches: list[Batch], tokens: int) -> Timing:
    """The manager behind `generate_batch`, so that making its cache and graphs is not timed.

    Without flash attention it can take minutes on long prompts. If it is stopped, it is credited
    with having finished by then.
    """
    config = GenerationConfig(do_sample=True, top_k=TOP_K, max_new_tokens=tokens, eos_token_id=-1)
    rows, length = len(batches[0]), len(batches[0][0])
    hints = WorkloadHints(length, tokens, rows)
    # Its cache takes most of the free memory, which off a GPU is the whole machine's.
    blocks = None if model.device.type == "cuda" else 2 * rows * ceil((length + tokens) / 256)
    batching = ContinuousBatchingConfig(num_blocks=blocks)
    manager = model.init_continuous_batching(config, batching, workload_hints=hints)
    path = f"generate_batch, {model.config._attn_implementation}"
    try:
        with torch.no_grad():
            manager.warmup()
        manager.start()
        for batch in batches:
            started = time.perf_counter()
            manager.add_requests(batch, max_new_tokens=tokens)
            if not _finishes(manager, rows, tokens, started + _PATIENCE_SECONDS):
                return Timing(_PATIENCE_SECONDS, f"{path}, stopped unfinished")
        return Timing(time.perf_counter() - started, path)
    finally:
        manager.stop(hard_stop=True)
        manager.destroy()


def _finishes(manager: Any, rows: int, tokens: int, deadline: float) -> bool:
    while rows and time.perf_counter() < deadline:
        result = manager.get_result(timeout=0.1)
        if result is None and not manager.is_running():
            raise RuntimeError("its thread has died")
        if result is not None and result.is_finished():
            if len(result.generated_tokens) != tokens:
                raise RuntimeError(result.error or "a row ended early")
            rows -= 1
    return not rows
