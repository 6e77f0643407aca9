"""`make gpu-check`'s table of speed, on random weights in bf16."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import product
from math import nan
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import gpu_baselines
import torch
from gpu_floor import bandwidth, step_bytes
from gpu_rightness import Figures, Skipped
from random_models import (
    GOAL,
    LLAMA,
    letter_tokenizer,
    metrics,
    odd_vowels,
    random_model,
    random_prompts,
    save_with_tokenizer,
)

import valuetree
from valuetree.decode.backends.choose import verified
from valuetree.errors import ValuetreeError, brief, is_out_of_memory
from valuetree.runtime.devices import default_kv_budget

_GB = 2**30
_KV_SHARE = 0.8  # Of the free memory. A pass over prompts needs the rest.
_COLUMNS = ("Figure", "Prompt", "Rows", "Result", "Target", "Measured", "Floor of a step", "Path")


class Size(NamedTuple):
    """What is timed."""

    large: dict[str, Any]
    small: dict[str, Any]
    prompt_lengths: tuple[int, ...]
    rows: tuple[int, ...]
    """The second is also that of `mcts`, and of PPO's episodes. Later ones have no target."""
    tokens: int
    search_tokens: int
    simulations: int
    """Also the branching of `mcts`."""
    ppo_tokens: int
    """Of an episode's prompt, and of its completion. No timed text is longer."""
    probe_bytes: int


_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3 |= {"max_position_embeddings": 8192}
_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
_1B = _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_1B |= {"tie_word_embeddings": True}
_ONE_LAYER = LLAMA | {"num_hidden_layers": 1}
SIZES = {
    "large": Size(_8B, _1B, (256, 4096), (1, 64, 256), 64, 10, 20, 128, _GB),
    # Its last batch fits no device, which shows how a row is skipped.
    "small": Size(_ONE_LAYER, _ONE_LAYER, (8,), (1, 8, 10**9), 4, 2, 2, 4, 2**16),
}


class Load(NamedTuple):
    """A batch of prompts."""

    length: int
    rows: int

    def prompts(self, seed: int) -> list[str]:
        """Other ones for each seed, so that no cache of prompts helps."""
        return random_prompts(self.rows, self.length, self.length, seed)


class Timing(NamedTuple):
    """One method on one load, in seconds."""

    whole: float
    step: float
    """What each further token of all the rows adds."""
    floor: float
    path: str


class Row(NamedTuple):
    """A line of the table. One that was skipped has no result, and says why in place of a path."""

    figure: str
    prompt_tokens: int
    rows: int
    result: float | None
    target: str
    measured: str
    floor_ms: float | None
    path: str


def _seconds(decode: Callable[..., object], load: Load, tokens: int) -> tuple[float, float]:
    """Of a whole decoding, and of each step but the first, which reads the prompts."""
    seconds = []
    for seed, count in enumerate((tokens, tokens, 1)):  # The first captures the graphs.
        prompts = load.prompts(seed)
        started = time.perf_counter()
        decode(prompts, max_new_tokens=count)
        seconds.append(time.perf_counter() - started)
    step = (seconds[1] - seconds[2]) / (tokens - 1)
    return seconds[1], step if step > 0 else nan  # Noise must not pass for a met target.


class Speed:
    """Each timing adds its rows to the table, and returns what else it found."""

    def __init__(self, device: torch.device, size: Size, folder: Path) -> None:
        self._device = device
        self._size = size
        self._folder = folder
        self._tokenizer = letter_tokenizer(size.large["vocab_size"])
        self._loads = [Load(*each) for each in product(size.prompt_lengths, size.rows)]
        self._run: Path | None = None
        self._sampled: dict[Load, Timing] = {}
        self.rows: list[Row] = []

    def all(self) -> list[Callable[[], Figures]]:
        """The timings, in order. PPO leaves the proxy, before the large model takes its room."""
        return [self.ppo_step, self.sample, self.guided, self.mcts, self.baselines]

    def table(self) -> str:
        """The rows, in Markdown."""
        lines = [list(_COLUMNS), ["---"] * len(_COLUMNS)]
        for row in self.rows:
            result = "skipped" if row.result is None else f"{row.result:.2f}"
            floor = "" if row.floor_ms is None else f"{row.floor_ms:.2f} ms"
            cells = (*row[:3], result, row.target, row.measured, floor, row.path)
            lines.append(list(map(str, cells)))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def ppo_step(self) -> Figures:
        """Seconds of a step of the small model, by phase."""
        load = Load(self._size.ppo_tokens, self._size.rows[1])
        model = self._model(self._size.small)
        path = verified(model).description
        name = save_with_tokenizer(model, self._folder / "small")
        del model
        counts = ("episodes_per_step", "calibration_episodes", "batch_size")
        settings = GOAL | dict.fromkeys(counts, load.rows) | {"steps": 3, "report_to": "none"}
        settings |= {"max_new_tokens": load.length, "ban_eos": True} | self._runtime
        run = self._folder / "timed"
        self._run = valuetree.train_ppo(name, load.prompts(0), odd_vowels, run, **settings)
        first, *later = metrics(run)[:3]
        keys = [key for key in first if key.startswith("seconds/")]
        parts = {key.partition("/")[2]: mean(step[key] for step in later) for key in keys}
        whole = mean(step["seconds"] for step in later)
        parts["the rest"] = whole - sum(parts.values())
        measured = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in parts.items())
        floor = 1000 * self._floor([self._small], load, load.length)
        self.rows.append(Row("PPO step, in seconds", *load, whole, "", measured, floor, path))
        return {"first step": first["seconds"], "GB/s": self._bandwidth / 1e9}

    def sample(self) -> Figures:
        """A step, over the time to read the weights and KV once."""
        figure = "sample: step over floor"
        timings = self._timings(figure, "sample", self._loads, [], {}, top_k=gpu_baselines.TOP_K)
        for load, timing in timings:
            self._sampled[load] = timing
            target = "1.7 or less" if load.rows in self._size.rows[:2] else ""
            self._add(figure, load, timing.step / timing.floor, target, timing)
        return {}

    def guided(self) -> Figures:
        """A step under the proxy and its goal critic, over that of `sample`."""
        figure = "guided under the proxy: step over sample's"
        given = {"proxy": self._trained()}
        for load, timing in self._timings(figure, "guided", self._loads, [self._small] * 3, given):
            self._add(figure, load, timing.step / self._sampled[load].step, "1.4 or less", timing)
        return {}

    def mcts(self) -> Figures:
        """A token's search with the small critic, over a step of `sample`."""
        size = self._size
        figure = f"mcts at S = k = {size.simulations}: step over sample's"
        loads = [load for load in self._loads if load.rows == size.rows[1]]
        given = {"critic": self._trained()}
        search = {"simulations": size.simulations, "branching": size.simulations}
        for load, timing in self._timings(figure, "mcts", loads, [self._small], given, **search):
            self._add(figure, load, timing.step / self._sampled[load].step, "10 or less", timing)
        return {}

    def baselines(self) -> Figures:
        """Tokens a second, with the prompts' reading, over those of the faster baseline."""
        figure = "sample: tokens a second over transformers'"
        for load in self._loads:
            if load not in self._sampled:
                self._skip(figure, load, "sample was skipped")
                continue
            ours = self._sampled[load]
            timings, notes = self._baselines(load)
            tokens = load.rows * self._size.tokens
            rates = [f"{tokens / each.seconds:.0f} by {each.path}" for each in timings]
            measured = "; ".join([f"{tokens / ours.whole:.0f}", *rates, *notes])
            ratio = min((each.seconds / ours.whole for each in timings), default=None)
            floor = 1000 * ours.floor
            self.rows.append(Row(figure, *load, ratio, "1 or more", measured, floor, ours.path))
        return {}

    @cached_property
    def _runtime(self) -> dict[str, Any]:
        return {"device": str(self._device), "dtype": "bfloat16"}

    @cached_property
    def _bandwidth(self) -> float:
        return bandwidth(self._device, self._size.probe_bytes)

    @cached_property
    def _large(self) -> Any:
        self._tidy()
        needed = sum(each.nbytes for each in self._model(self._size.large, "meta").parameters())
        if needed > self._room():
            raise Skipped(f"the large model's {needed / _GB:.0f} GB would not fit")
        return self._model(self._size.large)

    @cached_property
    def _small(self) -> Any:
        """Only its shape. The run has its weights."""
        return self._model(self._size.small, "meta")

    def _model(self, shape: dict[str, Any], device: str | None = None) -> Any:
        return random_model("llama", device or self._device, dtype=torch.bfloat16, **shape)

    def _trained(self) -> Path:
        if self._run is None:
            raise Skipped("ppo_step left no run")
        return self._run

    def _room(self) -> float:
        return _KV_SHARE * 2 * default_kv_budget(self._device)  # The default is half.

    def _floor(self, models: list[Any], load: Load, tokens: int) -> float:
        return step_bytes(models, load.rows * (load.length + tokens / 2)) / self._bandwidth

    def _timings(
        self,
        figure: str,
        method: str,
        loads: list[Load],
        small: list[Any],
        given: dict[str, Any],
        **settings: Any,
    ) -> Iterator[tuple[Load, Timing]]:
        """The large model beside these `small` ones. A load that does not fit gets its own row."""
        models = [self._large, *small]
        self._tidy()
        decoder = valuetree.Decoder(self._large, self._tokenizer, **given, **self._runtime)
        tokens = self._size.search_tokens if method == "mcts" else self._size.tokens
        settings |= {"ban_eos": True, "max_new_tokens": tokens}
        runners: Any = decoder._plan(["a"], method, settings).settings.roles.caches.values()
        room = self._room()
        settings |= {"kv_budget_gb": room / _GB, "batch_size": 256}
        decode = partial(decoder.decode, method=method, **settings)
        for load in loads:
            positions = load.rows * (load.length + tokens * settings.get("simulations", 1))
            needed = positions * sum(runner.position_bytes for runner in runners)
            if needed > room:
                self._skip(figure, load, f"needs {needed / _GB:.3g} GB of KV, of {room / _GB:.3g}")
                continue
            try:
                whole, step = _seconds(decode, load, tokens)
            except ValuetreeError as error:
                if not is_out_of_memory(error.__cause__ or error):
                    raise
                self._skip(figure, load, "it ran out of memory")
                continue
            path = "; ".join(dict.fromkeys(runner.description for runner in runners))
            yield load, Timing(whole, step, self._floor(models, load, tokens), path)

    def _baselines(self, load: Load) -> tuple[list[gpu_baselines.Timing], list[str]]:
        """Those that ran, and what stopped the others."""
        batches = [self._tokenizer(load.prompts(seed)).input_ids for seed in range(2)]
        timings = []
        notes = []
        for baseline in (gpu_baselines.generate, gpu_baselines.generate_batch):
            self._tidy()
            try:
                timings.append(baseline(self._large, batches, self._size.tokens))
            except Exception as error:
                reason = "out of memory" if is_out_of_memory(error) else brief(error)
                notes.append(f"{baseline.__name__} failed ({reason})")
        return timings, notes

    def _add(self, figure: str, load: Load, result: float, target: str, timing: Timing) -> None:
        measured = f"{1000 * timing.step:.2f} ms"
        floor = 1000 * timing.floor
        self.rows.append(Row(figure, *load, result, target, measured, floor, timing.path))

    def _skip(self, figure: str, load: Load, reason: str) -> None:
        self.rows.append(Row(figure, *load, None, "", "", None, reason))

    def _tidy(self) -> None:
        """Give back the last timing's pools."""
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
