"""The settings of decoding. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from valuetree.config.proxies import INSTRUCTION, NAME, by_name
from valuetree.data.text import refuse_half_characters
from valuetree.decode.methods.registry import METHODS, method_keys
from valuetree.runtime.settings import (
    ChatSettings,
    Count,
    Loading,
    Output,
    Positive,
    PromptSelection,
    Runtime,
    Settings,
    Tokens,
    Weight,
    Width,
)
from valuetree.storage.checkpoints import is_run


def _as_list(mix: Any) -> Any:
    if isinstance(mix, list | tuple) and not mix:
        return None
    return str(mix).split(",") if isinstance(mix, str | int | float) else mix


Dial = Annotated[float, Field(ge=0, le=100)]
MIX_AS_TEXT = BeforeValidator(_as_list)


class ModelSettings(Loading):
    """Which models decode."""

    checkpoint: str | None = None
    """A run directory, one of its checkpoints, or an export."""
    model: str | None = None
    """A causal language model, in place of a checkpoint: a hub name, a folder or an adapter."""
    proxy: str | dict[Annotated[str, Field(pattern=f"^{NAME}$")], str] | None = None
    """What steers the model: prompt:INSTRUCTION, a small run or a peft adapter. For several, give
    the flag for each, as NAME=PROXY. A run brings its critic too."""
    critic: str | None = None
    """Another run, a run inside this one such as refit, or a one-label sequence classifier."""
    reward: str | None = None
    """ask:MODEL:QUESTION, sentiment:positive, classifier:MODEL:LABEL, model:MODEL,
    FILE.py:FUNCTION, or their sum."""
    untrained: bool = False
    """Decode with the model that the checkpoint's training started from."""
    server: str | None = None
    """The URL of an OpenAI-compatible server that runs the model. --model is then its name there,
    and its key is read from VALUETREE_SERVER_KEY."""
    tokenizer: str | None = None
    """The server's tokenizer, if it is not that of --model, of the proxy or of the critic."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 16
    """How many texts the server is given at once."""
    server_timeout: Annotated[float, Field(gt=0, le=86_400)] = 300.0
    """How many seconds to wait for one answer from the server."""
    server_retries: Annotated[int, Field(ge=0, le=100)] = 5
    """How often to repeat a request after a timeout, a 429 or a 5xx, waiting longer each time."""

    @field_validator("proxy", mode="before")
    @classmethod
    def _several_proxies(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return by_name(list(map(str, value))) or None
        if isinstance(value, dict):
            named = value.items()
            return {
                name: str(each) if isinstance(each, Path) else each for name, each in named
            } or None
        return value

    @property
    def proxies(self) -> dict[str, str]:
        """Each proxy by its name."""
        return by_name([self.proxy]) if isinstance(self.proxy, str) else self.proxy or {}

    @property
    def instructions(self) -> dict[str, str]:
        """The texts of the proxies that are instructions, by name."""
        own = {name: each for name, each in self.proxies.items() if each.startswith(INSTRUCTION)}
        return {name: each.removeprefix(INSTRUCTION).strip() for name, each in own.items()}

    def __hash__(self) -> int:
        return hash(repr(self))  # A dict of proxies has no hash.

    @model_validator(mode="after")
    def _usable_proxies(self) -> Self:
        refuse_half_characters(self.proxy, "--proxy")
        if not all(self.proxies.values()):
            raise ValueError("--proxy is empty: give prompt:INSTRUCTION, a run or an adapter")
        if not all(self.instructions.values()):
            raise ValueError('--proxy needs its instruction too, as in "prompt:Be brief."')
        if self.instructions and self.server:
            raise ValueError(
                "a prompt: proxy needs the model's chance of any token, which --server does not "
                "give: run the model here, or use valuetree serve"
            )
        return self

    @model_validator(mode="after")
    def _server_or_local(self) -> Self:
        if self.server is None:
            if self.tokenizer:
                raise ValueError("--tokenizer is for --server: a local model has its own")
            return self
        url = urlsplit(self.server)  # No error quotes it, since it may hold a secret.
        if "@" in self.server or url.query or url.fragment:
            raise ValueError("--server takes a plain URL: put its key in VALUETREE_SERVER_KEY")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("--server takes a URL, such as http://127.0.0.1:8000")
        if self.checkpoint:
            raise ValueError(
                "--server takes the place of --checkpoint: give the run as --critic or --proxy"
            )
        return self

    @model_validator(mode="after")
    def _revision_of_a_hub_model(self) -> Self:
        if self.revision and self.model and (Path(self.model).exists() or "@" in self.model):
            raise ValueError("--revision is for a --model on the hub that names none itself")
        return self

    @classmethod
    def on(cls, runtime: Runtime, **models: Any) -> Self:
        """These models, loaded as `runtime` says."""
        placement = {name: getattr(runtime, name) for name in Runtime.model_fields}
        return cls.parse(placement | models)

    def for_another_model(self, **models: Any) -> Self:
        """On the same device and back end."""
        return self.on(self, backend=self.backend, cuda_graphs=self.cuda_graphs, **models)

    @property
    def checkpoint_name(self) -> str | None:
        """A run remembers its model's revision, so here --revision is that of an export."""
        on_hub = self.checkpoint and self.revision and not Path(self.checkpoint).parent.exists()
        return f"{self.checkpoint}@{self.revision}" if on_hub else self.checkpoint

    def require_one_policy(self) -> None:
        """For a command's validator."""
        if not self.server and (self.checkpoint is None) == (self.model is None):
            raise ValueError("give either --checkpoint DIR or --model ID")

    def run_or_model(self) -> Self:
        """Where one argument takes either, a `model` that names a run is the checkpoint."""
        if self.model and not self.server and is_run(Path(self.model)):
            return self.model_copy(update={"checkpoint": self.model, "model": None})
        return self


class GenerationSettings(ChatSettings):
    """What to generate, whatever the method."""

    samples: Width = 1
    """How many completions each prompt gets."""
    max_new_tokens: Tokens | None = None
    """The longest completion; by default the run's trained length, or 20, or 512 for a chat."""
    ban_eos: bool | None = None
    """Never end a completion early; by default as the run was trained, or false."""
    prompt_tokens: Tokens | None = None
    """Split whole texts: this many tokens are the prompt, and the rest is the reference."""
    seed: int = 0
    """Fixes every sample."""
    batch_size: Count = 256
    """How many searches run at once on one device. It changes only speed and memory."""
    kv_budget_gb: Positive | None = None
    """The most KV cache that they may hold; by default 2 on a CPU, or half a GPU's free memory."""
    trees: Annotated[int, Field(ge=0)] = 3
    """Record the search trees of this many prompts' first samples, for the report."""
    kl: bool = True
    """Store each completion's KL from the untrained model beside the output file."""
    mix: Annotated[tuple[Weight, ...] | None, MIX_AS_TEXT] = None
    """The critic's weight on each part of its reward, as in 1,0.5,0.5. Signs stay as trained."""
    dial: Dial | dict[str, Dial] | None = None
    """How hard to steer: 0 is off, and 1 is the default. For one of several proxies, NAME=DIAL."""
    proxy_strength: Weight | None = None
    """What --dial 1 stands for in a proxy; by default its run's, 1 for an adapter, or 2 for an
    instruction."""


class DecodeSettings(Output):
    """Continue prompts with one method."""

    models: ModelSettings
    selection: PromptSelection
    prompt: str | None = None
    """One prompt."""
    prompts: str | None = None
    """A prompt file, hf:NAME[:CONFIG][@SPLIT], or a shipped set such as demo:test/negative."""
    method: str = ""
    """The decoding method. With a proxy, it is guided if there is a critic, or else sample."""
    output: str | None = None
    """The JSON Lines file to write, or to finish. Without it, completions are printed."""
    explain: bool = False
    """Print the search behind each token."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        self.models.require_one_policy()
        if (self.prompt is None) == (self.prompts is None):
            raise ValueError("give either --prompt TEXT or --prompts FILE")
        if not self.method and not self.models.proxy:
            raise ValueError(f"--method is required: {', '.join(METHODS)}, or FILE.py:Class")
        if self.explain and self.method not in ("mcts", "guided", ""):
            raise ValueError(
                "--explain shows each token's choice, so it needs --method mcts or guided"
            )
        return self


def method_only_keys() -> set[str]:
    """The names of methods' settings, less those that a plug-in shares with one of ours."""
    return method_keys() - {*DecodeSettings.options(), *GenerationSettings.options()}


class TableFormat(Settings):
    """How results are shown."""

    format: Literal["brief", "text", "csv", "markdown", "latex"] | None = None
    """How the table is printed. By default brief, but text in evaluate or after --metrics."""


class CompareSettings(Output, TableFormat):
    """Decode with each of a config's methods, then evaluate. Run again, it continues."""

    output_dir: str
    """Where generations, results and the report go."""
    methods: list[dict[str, Any]] = Field(min_length=1)
    """In a config: the rows of the table. A list in place of a value gives a row for each."""
    baseline: str | None = None
    """The row that other rows' goal rates are compared with, prompt by prompt."""
