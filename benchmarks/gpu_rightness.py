"""`make gpu-check`'s checks of rightness, on tiny random models."""

import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import torch
from accelerate import dispatch_model
from random_models import (
    GOAL,
    LLAMA,
    metrics,
    odd_vowels,
    random_model,
    random_prompts,
    save_with_tokenizer,
)
from torch.utils._python_dispatch import TorchDispatchMode

import valuetree
from valuetree.decode.backends.choose import verified
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.runtime.transfers import has_streams

Figures = dict[str, Any]

_ROOT = Path(__file__).parents[1]
_TRAINING = {"episodes_per_step": 8, "calibration_episodes": 8, "max_new_tokens": 4}
_SLIDING = LLAMA | {"sliding_window": 16}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": LLAMA,
    "mistral": _SLIDING,
    "gemma2": _SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    # Each token goes to both experts, so that no rounding sends it to another.
    "gpt_oss": _SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
}
# Each process of a launch scores with this, so a launch that fell back to one process fails.
_TWO_PROCESS_REWARD = """
import torch.distributed

def odd_vowels(completions):
    assert torch.distributed.get_world_size() == 2
    return [sum(map(text.count, "aeiou")) % 2 for text in completions]
"""


class Skipped(Exception):
    """This machine lacks what a check needs."""


def _loss_gap(run: Path, other: Path) -> float:
    return abs(metrics(run)[-1]["loss/value"] / metrics(other)[-1]["loss/value"] - 1)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _errors(pairs: list[tuple[str, str]], place: Callable[[Any], Any]) -> Figures:
    """For each (family, back end): its worst relative error, against the model on the CPU."""
    rng = Random(0)
    nodes = [Node.root(Task(rng.choices(range(64), k=length), 20)) for length in (3, 9, 80, 120)]
    for _ in range(12):
        nodes.append(rng.choice(nodes[-6:]).child(rng.randrange(64)))
    texts = [torch.tensor([[*node.prefix.task.ids, *node.tokens]]) for node in nodes]
    figures: Figures = {"passed": True}
    for family, backend in pairs:
        build = partial(random_model, family, initializer_range=0.1, **_FAMILIES[family])
        model = build(attn_implementation="eager")  # Only this one caps its scores.
        expected = torch.stack([model(text).logits[0, -1] for text in texts])
        for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.1)):
            runner = verified(place(build().to(getattr(torch, dtype))), backend=backend)
            found = runner.logits([node.prefix for node in nodes]).cpu()
            error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
            figures[f"{family} in {dtype}, {runner.description}"] = error
            figures["passed"] &= error < tolerance
    return figures


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        self.count += 1
        return function(*arguments, **options or {})


class Checks:
    """Each check returns its figures, with `passed`."""

    def __init__(self, device: torch.device, folder: Path, all_families: bool) -> None:
        self._device = device
        self._folder = folder
        self._families = ["llama", "mistral", *(["gemma2", "gpt_oss"] if all_families else [])]
        self._llama = save_with_tokenizer(random_model("llama", **LLAMA), folder / "llama")
        self._prompts = random_prompts(16, 4, 20)

    def all(self) -> list[Callable[[], Figures]]:
        """The checks, in order."""
        decoding = [self.fast_path, self.back_ends, self.hybrid_model, self.model_on_two_gpus]
        training = [self.training_and_resume, self.qlora, self.nccl, self.fsdp2]
        return [*decoding, *training, self.side_by_side, self.operations]

    def fast_path(self) -> Figures:
        """Neither the kernel nor the graphs give way, for a plain Llama."""
        if not has_streams(self._device):
            raise Skipped("it needs a CUDA GPU")
        path = verified(random_model("llama", **LLAMA).to(self._device, torch.bfloat16)).description
        kernel = "Triton kernel" if self._device.type == "cuda" else "plain attention"
        return {"path": path, "passed": path == f"tree, {kernel}, graphs"}

    def back_ends(self) -> Figures:
        """Both back ends give the model's own logits, also with windows, caps, sinks or experts."""
        pairs = [("llama", "stock"), *((family, "tree") for family in self._families)]
        return _errors(pairs, lambda model: model.to(self._device))

    def hybrid_model(self) -> Figures:
        """So does a model with recurrent state."""
        if self._device.type == "sim":
            raise Skipped("the simulation has no convolution")
        return _errors([("lfm2", "stock")], lambda model: model.to(self._device))

    def model_on_two_gpus(self) -> Figures:
        """So does a model whose later layers are on a second GPU."""
        self._need_two_gpus()
        first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
        second = ["model.layers.1", "model.norm", "lm_head"]
        places = dict.fromkeys(first, 0) | dict.fromkeys(second, 1)
        pairs = [("llama", "tree"), ("llama", "stock")]
        return _errors(pairs, partial(dispatch_model, device_map=places))

    def training_and_resume(self) -> Figures:
        """A resumed run is near an unbroken one. A GPU's backward pass is not deterministic."""
        whole = self._train("whole", steps=2)
        for steps in (1, 2):
            parts = self._train("parts", steps=steps, resume=True)
        ratio = [step["ratio"] for step in metrics(whole)]
        gap = _loss_gap(whole, parts)
        figures = self._learnt(parts, "guided")
        figures["passed"] &= abs(ratio[0] - 1) < 0.2 and gap < 0.05
        return figures | {"ratio": ratio, "value loss, resumed against unbroken": gap}

    def qlora(self) -> Figures:
        """Training and search run on 4-bit weights."""
        if find_spec("bitsandbytes") is None or self._device.type != "cuda":
            raise Skipped("it needs a CUDA GPU, and pip install '.[4bit]'")
        return self._learnt(self._train("qlora", steps=2, load_in_4bit=True), "mcts")

    def nccl(self) -> Figures:
        """Two processes with whole models learn what one does."""
        self._need_two_gpus()
        return self._two_processes("one-node", lora=True)

    def fsdp2(self) -> Figures:
        """Two processes that shard all the weights learn what one does."""
        self._need_two_gpus()
        return self._two_processes("fsdp2", lora=False)

    def side_by_side(self) -> Figures:
        """With four networks on their own streams, and rows that come and go, texts are the CPU's.

        Rounding may decide a near-tie, so one text may differ.
        """
        run = self._train("proxy", steps=2, device="cpu", dtype="float32", **GOAL)
        texts = []
        for device in ("cpu", str(self._device)):
            decoder = valuetree.Decoder(self._llama, proxy=run, device=device, dtype="float32")
            settings = {"max_new_tokens": 4, "batch_size": 12, "stop": ["a", "e", "i"]}
            texts.append(decoder.generate(self._prompts, "guided", **settings))
        differing = sum(ours != theirs for ours, theirs in zip(*texts, strict=True))
        return {"texts that differ": differing, "passed": differing <= 1}

    def operations(self) -> Figures:
        """The operations for each new token do not grow with the number of long prompts."""
        if self._device.type == "cpu":
            raise Skipped("a CPU reads each long prompt apart")
        decoder = valuetree.Decoder(self._llama, device=str(self._device))
        counts = {}
        for count in (32, 2):
            prompts = random_prompts(count, 80, 80)
            decode = partial(decoder.decode, prompts, max_new_tokens=4, ban_eos=True)
            decode()  # It captures the graphs.
            with _Operations() as operations:
                decode()
            counts[f"{count} prompts"] = operations.count / 4
        return counts | {"passed": counts["32 prompts"] <= 1.2 * counts["2 prompts"]}

    def _need_two_gpus(self) -> None:
        if self._device.type != "cuda" or torch.cuda.device_count() < 2:
            raise Skipped("it needs two CUDA GPUs")

    def _train(self, name: str, **settings: Any) -> Path:
        usual = {"device": str(self._device), "dtype": "bfloat16", "learning_rate": 3e-3}
        settings = _TRAINING | usual | {"ban_eos": True, "report_to": "none"} | settings
        run = self._folder / name
        return valuetree.train_ppo(self._llama, self._prompts, odd_vowels, run, **settings)

    def _learnt(self, run: Path, method: str) -> Figures:
        """Whether a run started at its reference, moved away, and decodes."""
        kl = [step["kl"] for step in metrics(run)]
        decoder = valuetree.Decoder(run, device=str(self._device))
        rows = decoder.decode(random_prompts(2, 3, 9), method)
        return {"kl": kl, "passed": abs(kl[0]) < 1e-3 and kl[1] != 0 and len(rows) == 2}

    def _two_processes(self, config: str, lora: bool) -> Figures:
        settings = _TRAINING | {"steps": 2, "dtype": "float32", "learning_rate": 1e-3}
        settings |= {"lora": lora, "ban_eos": True, "report_to": "none"}
        alone = self._train(f"{config}-alone", **settings)
        prompts = self._folder / "prompts.txt"
        prompts.write_text("\n".join(self._prompts))
        reward = self._folder / "reward.py"
        reward.write_text(_TWO_PROCESS_REWARD)
        run = self._folder / config
        command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
        command += ["--config_file", str(_ROOT / f"configs/accelerate/{config}.yaml")]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(_free_port())]
        command += ["-m", "valuetree", "train", "--model", self._llama, "--prompts", str(prompts)]
        command += ["--reward", f"{reward}:odd_vowels", "--output_dir", str(run)]
        for name, value in settings.items():
            command += [f"--{name}", str(value).lower()]
        with subprocess.Popen(command) as launch:
            try:
                launch.wait(timeout=600)
            finally:
                launch.terminate()  # On this signal the launcher ends its processes too.
        if launch.returncode:
            return {"passed": False, "error": f"the launch exited with {launch.returncode}"}
        gap = _loss_gap(run, alone)
        figures = self._learnt(run, "guided")
        figures["passed"] &= gap < 0.05
        return figures | {"value loss, two processes against one": gap}
