"""What the host does for one `guided` token under a proxy, counted on the simulated GPU."""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from random_models import (
    GOAL,
    LLAMA,
    letter_tokenizer,
    odd_vowels,
    random_model,
    random_prompts,
    save_with_tokenizer,
)
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parents[1]))
import valuetree
from tests.support import simdevice, simgraph

_ROWS = 8
_VOCABULARY = 32_000  # A small one would be shortlisted in fewer operations.
_FEW_TOKENS = 3
_MORE_TOKENS = 7


class _Calls(TorchDispatchMode):
    """Counts torch's operations outside graphs: on any device, and views too."""

    count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        self.count += not simgraph.counts["replaying"]
        return function(*arguments, **options or {})


def per_token(layers: int, folder: Path) -> dict[str, float]:
    """With a model, a proxy and a goal critic of this depth: what each further token adds."""
    shape = LLAMA | {"num_hidden_layers": layers, "vocab_size": _VOCABULARY}
    small = save_with_tokenizer(random_model("llama", **shape), folder / "small")
    prompts = random_prompts(_ROWS, 4, 12)
    quick = {"steps": 1, "episodes_per_step": 8, "calibration_episodes": 8, "minibatches": 1}
    quick |= {"max_new_tokens": _MORE_TOKENS, "ban_eos": True}
    settings = quick | GOAL | {"device": "cpu", "report_to": "none"}
    run = valuetree.train_ppo(small, prompts, odd_vowels, folder / "run", **settings)
    large = random_model("llama", **shape).to(simdevice.SIM)
    decoder = valuetree.Decoder(large, letter_tokenizer(_VOCABULARY), proxy=run, dtype="float32")

    def counted(tokens: int) -> Counter[str]:
        launches = simdevice.ops.total()
        before = simgraph.counts.copy()
        with _Calls() as calls:
            decoder.decode(prompts, "guided", max_new_tokens=tokens)
        own = Counter(operations=calls.count, launches=simdevice.ops.total() - launches)
        return own + (simgraph.counts - before)

    decoder.decode(prompts, "guided", max_new_tokens=_MORE_TOKENS)  # It captures the graphs.
    few = counted(_FEW_TOKENS)
    more = counted(_MORE_TOKENS)
    names = ("operations", "launches", "waits", "replays", "captures")
    return {name: (more[name] - few[name]) / (_MORE_TOKENS - _FEW_TOKENS) for name in names}


def main() -> None:
    """Print the counts at two depths."""
    lines = [
        "| Layers | Operations outside graphs | Their launches | Waits | Graphs replayed |",
        "|---|---|---|---|---|",
        "| Target | 200 | | 1 | |",
    ]
    for layers in (2, 32):
        with tempfile.TemporaryDirectory() as folder:
            counts = per_token(layers, Path(folder))
        row = "| {} | {operations:g} | {launches:g} | {waits:g} | {replays:g} |"
        lines.append(row.format(layers, **counts))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
