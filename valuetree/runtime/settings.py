"""Validated settings. One model per command gives its YAML keys, its flags and its `--help`."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from valuetree.errors import ValuetreeError, suggest
from valuetree.runtime.console import say

# Far above real use: past them, a typo is likelier than a plan.
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_TOKENS = 131_072
MAX_WIDTH = 10_000
MAX_GENERATIONS = 10_000_000

TEXT_LENGTH = 20
ANSWER_LENGTH = 512

Count = Annotated[int, Field(ge=1)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Weight = Annotated[float, Field(ge=0, le=1_000_000)]  # A far larger one overflows the logits.
Fraction = Annotated[float, Field(ge=0, le=1)]


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


def usual_length(prompts: Iterable[object], ban_eos: bool | None) -> int:
    """The length where nobody has set one: a few tokens after a text, and room for an answer."""
    has_chats = not all(isinstance(prompt, str) for prompt in prompts)
    return ANSWER_LENGTH if has_chats and not ban_eos else TEXT_LENGTH


def is_list(annotation: Any) -> bool:
    """Whether a field of this type takes a list, perhaps among other things."""
    return any(get_origin(each) is list for each in (annotation, *get_args(annotation)))


class Settings(BaseModel):
    """Frozen, validated values. A field's docstring is its line in `--help`.

    A field may be a group of other settings, which flags and configs name flat.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("a true or false value makes no sense here")
        if isinstance(value, PurePath):
            value = str(value)
        if isinstance(value, str) and is_list(annotation):
            return [value]
        return value

    @classmethod
    @cache
    def groups(cls) -> dict[str, type["Settings"]]:
        """The fields that are groups, with their types."""
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {
            name: kind
            for name, kind in kinds.items()
            if isinstance(kind, type) and issubclass(kind, Settings)
        }

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """Its own fields, and then those of each group, by the names that users write."""
        groups = cls.groups()
        fields = cls.model_fields.items()
        options = {field.alias or name: field for name, field in fields if name not in groups}
        for group in groups.values():
            options |= group.options()
        return options

    @staticmethod
    def refuse_unknown(values: Iterable[Any], known: Collection[str], where: str = "") -> None:
        """Raise for the first key that is not `known`, and suggest the nearest that is."""
        for key in values:
            if key not in known:
                raise ValuetreeError(f"{where}unknown setting {key}{suggest(str(key), known)}")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, turning the first problem into a one-line error."""
        cls.refuse_unknown(values, cls.options())
        groups = cls.groups()
        grouped = {key for group in groups.values() for key in group.options()}
        nested = {key: value for key, value in values.items() if key not in grouped}
        nested |= {name: group.pick(values) for name, group in groups.items()}
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            problems = error.errors()
        # Of a union's types, the one that the value got furthest in has the telling problem.
        alike = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(alike, key=lambda each: len(each["loc"]))
        name = str(problem["loc"][0]) if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            description = cls.options()[name].description or ""
            raise ValuetreeError(" ".join([f"--{name} is required.", *description.split()]))
        raise ValuetreeError(f"--{name} {problem['input']!r:.80}: {reason}" if name else reason)

    def flat(self) -> dict[str, Any]:
        """The values by their flat names, for a file or a log."""
        values = self.model_dump(exclude=set(self.groups()))
        for name in self.groups():
            values |= getattr(self, name).flat()
        return values

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Like `parse`, taking only this model's keys from a wider set."""
        return cls.parse({key: value for key, value in values.items() if key in cls.options()})


def show_settings(*settings: Any, but: Collection[str] = ()) -> None:
    """Log resolved settings, less the keys in `but`. --verbose prints them."""
    values = {key: value for each in settings for key, value in each.flat().items()}
    shown = [key for key, value in values.items() if value is not None and key not in but]
    say("settings: " + " ".join(f"{key}={values[key]!r:.200}" for key in shown), logging.DEBUG)


class Runtime(Settings):
    """How models are loaded."""

    device: str = "auto"
    """Where the models run: cpu, cuda, cuda:N or mps. auto takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of frozen weights and of products. auto follows accelerate's mixed_precision,
    or else takes bfloat16 on a GPU and float32 elsewhere."""
    trust_remote_code: bool = False
    """Run the Python code that a model's repository ships."""


class Loading(Runtime):
    """How the policy and the critic are loaded and run."""

    revision: str | None = None
    """The branch, tag or commit of --model on the hub. Name any other model's as
    NAME@REVISION."""
    load_in_4bit: bool | None = None
    """Quantise the frozen weights as QLoRA does, which needs bitsandbytes. By default, a
    checkpoint is loaded as it was trained."""
    backend: Literal["auto", "tree", "stock"] = "auto"
    """How the models are run. tree is the fastest, and stock runs any causal model. auto takes
    tree for every model on which it gives the right results."""
    cuda_graphs: bool = True
    """Replay decoding passes from CUDA graphs."""


class PromptSelection(Settings):
    """Which part of a prompt file to read, and how."""

    limit: Count | None = None
    """Use only this many rows."""
    offset: Annotated[int, Field(ge=0)] = 0
    """Skip this many rows first."""
    column: str | None = None
    """The column or key that holds the text, if it has none of the usual names."""
    encoding: str | None = None
    """The file's encoding, such as cp1251, where it cannot be detected."""


class ChatSettings(Settings):
    """How a prompt is put to the model, and where its answer ends.

    A setting that is not given is taken from the checkpoint.
    """

    chat: bool | None = None
    """Send each plain prompt as the user's message in a chat. If a chat ends with the assistant's
    message, write that answer afresh."""
    system: str | None = None
    """A system message for chats that have none. It turns plain prompts into chats too."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Options for the chat template, as JSON. A row's own options take precedence."""
    stop: list[str] | None = None
    """End a completion at this text, which is left out of it. Repeat the flag to give several
    texts, and write \\n for a line break."""

    @field_validator("stop")
    @classmethod
    def _without_empty_texts(cls, texts: list[str] | None) -> list[str] | None:
        return texts and [text for text in texts if text]

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value


class Output(Settings):
    """What becomes of results."""

    overwrite: bool = False
    """Replace earlier results instead of refusing."""
    report_to: Literal["wandb", "none"] = "wandb"
    """Where figures are logged besides the output's own files."""
    log_texts: bool = False
    """Send prompts, completions and the report to wandb too. By default only figures go."""
    wandb_project: str = "valuetree"
    """The wandb project to log to."""
