"""How proxies and their dials are named on a command line."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from valuetree.errors import ValuetreeError

INSTRUCTION = "prompt:"
NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_NAMED = re.compile(rf"({NAME})=(.*)", re.DOTALL)


def by_name(proxies: Sequence[str]) -> dict[str, str]:
    """Each is NAME=PROXY, or takes the name of its folder. An instruction's name is `prompt`."""
    named: dict[str, str] = {}
    for text in proxies:
        match = _NAMED.fullmatch(text)
        if match and not os.path.exists(text):
            name, text = match.groups()
            if name in named:
                raise ValuetreeError(f"two proxies are named {name}: rename one")
        else:
            name = stem = _own_name(text)
            while name in named:
                name = f"{stem}-{len(named) + 1}"
                stem = name
        named[name] = text
    return named


def _own_name(proxy: str) -> str:
    found = re.search(NAME, "prompt" if proxy.startswith(INSTRUCTION) else Path(proxy).name)
    return found[0] if found else "proxy"


def refuse_a_sentence(proxy: str) -> None:
    """What is not an instruction must be a path, or could be a name on the hub."""
    start = Path(os.path.expanduser(proxy)).parts[:1]
    if not (re.fullmatch(r"[\w./@-]+", proxy) or any(map(os.path.exists, start))):
        raise ValuetreeError(
            f"--proxy {proxy!r:.80} is not a folder; an instruction begins with {INSTRUCTION}"
        )


def dials_from(words: Sequence[str]) -> str | dict[str, str]:
    """One number for every proxy, or NAME=NUMBER for some of them."""
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    dials = {match[1]: match[2] for match in map(_NAMED.fullmatch, words) if match}
    if len(dials) < len(words):
        raise ValuetreeError("--dial takes one number, or NAME=NUMBER once for each proxy")
    return dials
