"""From the text of `--reward` or `--judge` to its parts. Nothing is imported or run."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from math import inf
from typing import Any

from valuetree.errors import ValuetreeError, suggest
from valuetree.rewards.terms import Kind, Term

FORMS = (
    "ask:MODEL:QUESTION, sentiment:positive, sentiment:negative, classifier:MODEL:LABEL, "
    "model:MODEL, zero-shot:MODEL:LABEL,OTHER, nli:positive, nli:negative, coherence, "
    "degenerate, stock, FILE.py:FUNCTION or MODULE:FUNCTION"
)
_SENTIMENT = "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_NLI = "zero-shot:facebook/bart-large-mnli"
_ALIASES = {
    "sentiment:positive": f"{_SENTIMENT}:positive",
    "sentiment:negative": f"{_SENTIMENT}:negative",
    "coherence": "coherence:sentence-transformers/all-MiniLM-L6-v2",
    "nli:positive": f"{_NLI}:positive,negative",
    "nli:negative": f"{_NLI}:negative,positive",
}
_BARE_NAMES = ("sentiment", "coherence", "degenerate", "stock")
_SIGN = r"\s+[+-]\s+"
_PIECE = re.compile(rf"(?s){_SIGN}.*?(?={_SIGN}|\Z)")  # A sign, and the text up to the next.
_FACTOR = r"([\d.]+(?:[eE][+-]?\d+)?)\s*\*\s*"
_TERM = re.compile(rf"(?s)(?:{_FACTOR})?((?:not:|logit:|soft:)*)(.*?)(@completion)?")
# What is left in a zero-shot judge's last label when the next part's sign lacks its spaces.
_SWALLOWED_PART = re.compile(rf"\d\s*\*|\s[+-]|(\+\s*|-\s+)({'|'.join(_BARE_NAMES)})")
# A model on a server is NAME@URL. That name may hold colons, and the URL's first ones are its own.
_URL = r"https?://(?:\[[\w:]+\]|[\w.-]+)(?::\d+)?(?:/[^\s:]*)?"
_QUESTION = re.compile(rf"ask:([^\s@]+@{_URL}|(?:[A-Za-z]:\\)?[^:]+):\s*(\S.*)", re.DOTALL)


def parse_spec(spec: str) -> list[Term]:
    """The parts of a sum, which spaces around + and - separate.

    A sign belongs to a path if that path exists, and to a label if no part can begin after it.
    """
    spec = spec.strip()
    pieces = _PIECE.findall(f" - {spec[1:]}" if spec.startswith("-") else f" + {spec}")
    terms = []
    while pieces:
        count = _pieces_of_first_part(pieces)
        terms.append(_term(pieces[:count]))
        pieces = pieces[count:]
    return terms


def _readings(pieces: Sequence[str]) -> Iterator[tuple[int, Term]]:
    """Each number of leading pieces that can be one part, with that part."""
    for count in range(1, len(pieces) + 1):
        with suppress(ValuetreeError):
            yield count, _term(pieces[:count])


def _pieces_of_first_part(pieces: Sequence[str]) -> int:
    readings = dict(_readings(pieces))
    local = [n for n, term in readings.items() if os.path.exists(os.path.expanduser(term.target))]
    named = [n for n, term in readings.items() if not re.search(_SIGN, term.target)]
    # "OneDrive" may stand beside "OneDrive - Acme", so the longest path wins.
    count = max(local, key=lambda n: len(readings[n].target), default=min(named, default=1))
    if count in readings and readings[count].kind == "ask":
        return _pieces_of_question(pieces, count)
    # A classifier's labels are checked when it loads, so a faulty part cannot hide in one.
    while count + 1 in readings and readings[count + 1].kind == "classifier":
        if _begins_a_part(pieces[count:]):
            break
        count += 1
    return count


def _pieces_of_question(pieces: Sequence[str], least: int) -> int:
    """A question runs on to its question mark, unless a whole part begins before that."""
    for count in range(least, len(pieces) + 1):
        if re.search("[?？؟]", pieces[count - 1]):
            return count
        if any(_readings(pieces[count:])):
            break
    return least


def _begins_a_part(pieces: Sequence[str]) -> bool:
    """Whether a part, even a misspelt one, starts here."""
    text = pieces[0].lstrip()[1:].lstrip()
    return bool(re.search("[*:]", text) or suggest(text, _BARE_NAMES) or any(_readings(pieces)))


def _term(pieces: Sequence[str]) -> Term:
    sign, text = re.split(f"({_SIGN})", "".join(pieces), maxsplit=1)[1:]
    match = _TERM.fullmatch(text)
    assert match is not None, "the pattern takes any text"
    factor, modifiers, plain, completion_only = match.groups()
    size = _size(factor or "1", text)
    weight = -size if "-" in sign else size
    if plain == "sentiment":
        plain = "sentiment:positive"
    kind, target, detail = _kind(plain)
    if kind == "coherence" and completion_only:
        raise ValuetreeError("coherence compares the completion with its prompt: drop @completion")
    prefixes: Any = tuple(modifiers.split(":")[:-1])
    return Term(kind, target, detail, plain, weight, prefixes, bool(completion_only))


def _size(factor: str, text: str) -> float:
    with suppress(ValueError):
        if 0 < float(factor) < inf:
            return float(factor)
    raise ValuetreeError(f"{text!r} needs a weight above 0, as in 0.5*coherence")


def _kind(text: str) -> tuple[Kind, str, str]:
    """A part's kind, target and detail."""
    full = _ALIASES.get(text, text)
    if full == "degenerate":
        return "degenerate", "", ""
    if full == "stock":
        return "stock", "", ""
    head, _, rest = full.partition(":")
    if head == "ask":
        return "ask", *_model_and_question(full)
    if head in ("model", "coherence") and rest:
        return "model" if head == "model" else "coherence", rest, ""
    model, _, labels = rest.rpartition(":")
    if head == "classifier" and model and labels:
        return "classifier", model, labels
    if head == "zero-shot" and model and "," in labels:
        if _SWALLOWED_PART.search(labels.rpartition(",")[2]):
            raise ValuetreeError(
                f"the last label of {text!r} runs into another part: put spaces around + and -"
            )
        return "zero-shot", model, labels
    path, _, function = full.rpartition(":")
    if path.endswith(".py") and function:
        if not os.path.isfile(os.path.expanduser(path)):
            raise ValuetreeError(f"the reward's file {path} does not exist")
        return "file", path, function
    if function.isidentifier() and _is_installed(path):
        return "module", path, function
    raise ValuetreeError(f"{text!r} is not a reward: use {FORMS}")


def _model_and_question(text: str) -> tuple[str, str]:
    if re.search(r"://[^\s/?]*@\S*:", text):  # No error quotes it, since it holds a secret.
        raise ValuetreeError("ask: takes a plain URL: put its key in VALUETREE_SERVER_KEY")
    match = _QUESTION.fullmatch(text)
    if not match or re.match(r"//|\d+(/\S*)?$", match[2]):  # What is left of a URL is no question.
        raise ValuetreeError(
            f"{text!r} should be ask:MODEL:QUESTION, or ask:NAME@URL:QUESTION for a server"
        )
    if re.search(r"[?？؟]\s*[+-]", match[2]):
        raise ValuetreeError(f"{text!r} runs into another part: put spaces around + and -")
    return match[1], match[2]


def _is_installed(module: str) -> bool:
    """Only the top package is looked for, since finding what is inside it would import it."""
    names = module.split(".")
    if not all(name.isidentifier() for name in names):
        return False
    return names[0] in sys.modules or find_spec(names[0]) is not None
