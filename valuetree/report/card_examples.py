"""The programs in a model card. They must run as they stand, whatever the export holds."""

import shlex
from dataclasses import dataclass

from valuetree.storage.checkpoints import Checkpoint

_PROMPT = "YOUR PROMPT"


@dataclass(frozen=True)
class Example:
    """How to use an export that is known to its users as `name`."""

    name: str
    export: Checkpoint
    is_on_hub: bool
    loader: str
    """The class that transformers loads the whole model with."""
    is_chat: bool
    adds_tokens: bool
    """Whether the adapter has more tokens than its base."""
    trust_remote_code: bool

    @property
    def whole_model(self) -> str:
        """Where the policy's whole model is: `.`, a folder of the export, or a name on the hub."""
        is_at_the_top = (self.export.path / "config.json").exists()
        return "." if is_at_the_top else self.export.manifest.base_model

    @property
    def adapter(self) -> str | None:
        """Where the adapter on that model is, if there is one."""
        manifest = self.export.manifest
        if (self.export.path / "adapter_config.json").exists():
            return "."
        if self.whole_model != "." and manifest.reference_model != manifest.base_model:
            return manifest.reference_model
        return None

    def paragraphs(self) -> list[str]:
        """The card's section on use."""
        return [
            f"`{self.name}` stands for this export's folder, or its name on the hub. "
            "To decode with the critic's help:",
            _block("python", self._with_valuetree()),
            _block("bash", [self._command()]),
            "To sample without the critic, and without valuetree:",
            _block("python", [*self._loading(), "", *self._sampling()]),
        ]

    @property
    def _trust(self) -> str:
        return ", trust_remote_code=True" if self.trust_remote_code else ""

    @property
    def _must_ask_for_a_chat(self) -> bool:
        """A run that was trained on messages does not turn plain prompts into chats itself."""
        return self.is_chat and not self.export.manifest.turn.chat

    def _with_valuetree(self) -> list[str]:
        chat = ", chat=True" if self._must_ask_for_a_chat else ""
        return [
            "import valuetree",
            "",
            f"decoder = valuetree.Decoder({self.name!r}{self._trust})",
            f"print(decoder.generate([{_PROMPT!r}], 'mcts'{chat}))",
        ]

    def _command(self) -> str:
        words = ["valuetree", "decode", "--checkpoint", self.name, "--method", "mcts"]
        if self._must_ask_for_a_chat:
            words.append("--chat")
        if self.trust_remote_code:
            words.append("--trust_remote_code")
        return shlex.join([*words, "--prompt", _PROMPT])

    def _arguments(self, place: str) -> str:
        """What `from_pretrained` takes for a place."""
        if place == ".":
            return repr(self.name)
        if place.startswith("./"):
            return f"folder + {place[1:]!r}"
        repository, _, revision = place.partition("@")
        return f"{repository!r}, revision={revision!r}" if revision else repr(repository)

    def _finding_the_folder(self) -> list[str]:
        """Given a `subfolder`, transformers would still follow the adapter at the top."""
        if not self.whole_model.startswith("./") and not (self.adapter or "").startswith("./"):
            return [""]
        if not self.is_on_hub:
            return ["", f"folder = {self.name!r}"]
        download = f"folder = huggingface_hub.snapshot_download({self.name!r})"
        return ["import huggingface_hub", "", download]

    def _loading(self) -> list[str]:
        whole = self._arguments(self.whole_model)
        lines = [
            "import peft, transformers" if self.adapter else "import transformers",
            *self._finding_the_folder(),
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({self.name!r}{self._trust})",
            f"model = transformers.{self.loader}.from_pretrained({whole}{self._trust})",
        ]
        if self.whole_model != "." and (self.export.path / "generation_config.json").exists():
            config = f"transformers.GenerationConfig.from_pretrained({self.name!r})"
            lines.append(f"model.generation_config = {config}")
        if self.adapter and self.adds_tokens:
            lines.append("model.resize_token_embeddings(len(tokenizer))")
        if self.adapter:
            adapter = self._arguments(self.adapter)
            lines.append(f"model = peft.PeftModel.from_pretrained(model, {adapter})")
        return lines

    def _inputs(self) -> list[str]:
        turn = self.export.manifest.turn
        if not self.is_chat:
            return [f"inputs = tokenizer({_PROMPT!r}, return_tensors='pt')"]
        messages = [{"role": "system", "content": turn.system}] if turn.system else []
        messages.append({"role": "user", "content": _PROMPT})
        options = f", **{turn.chat_template_kwargs!r}" if turn.chat_template_kwargs else ""
        return [
            f"messages = {messages!r}",
            "inputs = tokenizer.apply_chat_template(",
            f"    messages, add_generation_prompt=True, return_tensors='pt'{options}",
            ")",
        ]

    def _sampling(self) -> list[str]:
        manifest = self.export.manifest
        settings = f"max_new_tokens={manifest.max_new_tokens}, do_sample=True, top_k=0"
        lines = [
            *self._inputs(),
            f"output = model.generate(**inputs, {settings})",
            "new_tokens = output[0, inputs['input_ids'].shape[1] :]",
            "text = tokenizer.decode(new_tokens, skip_special_tokens=True)",
        ]
        if manifest.turn.stop:
            lines += [f"for stop in {manifest.turn.stop!r}:", "    text = text.partition(stop)[0]"]
        return [*lines, "print(text)"]


def _block(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])
