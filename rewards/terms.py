"""One part of a reward, as it is named and stored."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from valuetree.errors import ValuetreeError

Kind = Literal[
    "ask",
    "classifier",
    "zero-shot",
    "model",
    "coherence",
    "degenerate",
    "stock",
    "file",
    "module",
    "python",
]
StoredTerms = list[dict[str, Any]]
"""A reward's parts as JSON, in a manifest or beside a generations file."""


@dataclass(frozen=True)
class Term:
    """One part of a sum, with its weight. The kind `python` is a function in memory."""

    kind: Kind
    target: str
    """A model, a file or a module."""
    detail: str
    """Labels, a question or a function."""
    text: str
    """Its name, without the weight and the modifiers."""
    weight: float = 1.0
    prefixes: tuple[Literal["not", "logit", "soft"], ...] = ()
    completion_only: bool = False

    @property
    def name(self) -> str:
        """Its name with the modifiers, as in `not:sentiment:positive@completion`."""
        suffix = "@completion" if self.completion_only else ""
        return ":".join([*self.prefixes, self.text]) + suffix

    @property
    def runs_code(self) -> bool:
        """Whether scoring with it runs somebody's Python."""
        return self.kind in ("file", "module", "python")

    @property
    def is_remote(self) -> bool:
        """Whether scoring with it sends the texts, and the user's key, to a server."""
        return "://" in self.target

    def located(self) -> "Term":
        """With a local path made absolute, so that it means the same from any folder."""
        path = os.path.expanduser(self.target)
        is_local_model = not self.runs_code and os.path.isdir(path)
        if self.kind == "file" or is_local_model:
            return self._at(str(Path(path).resolve()))
        return self

    def without_folders(self) -> "Term":
        """With a local path cut to its last name, which stays when the files move."""
        return self._at(Path(self.target).name) if os.path.isabs(self.target) else self

    def _at(self, target: str) -> "Term":
        kind = "" if self.kind == "file" else self.kind
        text = ":".join(filter(None, [kind, target, self.detail]))
        return replace(self, target=target, text=text)


def name_of(terms: Iterable[Term]) -> str:
    """A sum as people write it. It is for showing: weights are rounded, and paths not quoted."""
    pieces = []
    for term in terms:
        sign = "-" if term.weight < 0 else "+"
        factor = "" if abs(term.weight) == 1 else f"{abs(term.weight):g}*"
        pieces.append(f"{sign} {factor}{term.name}")
    return " ".join(pieces).removeprefix("+ ")


def to_stored(terms: Iterable[Term]) -> StoredTerms:
    """The parts as plain JSON values."""
    return [asdict(term) | {"prefixes": list(term.prefixes)} for term in terms]


def from_stored(stored: Iterable[Mapping[str, Any]]) -> list[Term]:
    """Read back what `to_stored` gave. Nothing is imported, run or looked for on the disk."""
    try:
        return TypeAdapter(list[Term]).validate_python(stored)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ValuetreeError(
            f"the stored reward cannot be read ({reason}): name it with --reward"
        ) from None
