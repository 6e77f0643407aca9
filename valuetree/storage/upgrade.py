"""What earlier releases stored, brought up to date as it is read. Other code knows one format.

Nothing here changes a file. docs/formats.md says what each format lacks.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from math import log
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.runtime.files import read_json, stored_config

CHECKPOINT_FORMAT = 4
RESULTS_FORMAT = 2
"""Of generations and what lies beside them, of results.json and of A/B keys."""

Stored = dict[str, Any]

# In a reward's name, a part that is MODULE:FUNCTION or a function in memory. Its digest was of
# bytecode, which no later release can work out again.
_KNOWN_BY_BYTECODE = re.compile(
    r"(^-?|[ *])((not|logit|soft):)*"
    r"(?!(not|logit|soft|classifier|model|coherence|sentiment|nli):)[\w.]+(?<!\.py):"
)
_DIGESTS = re.compile(r"( [0-9a-f]{16}| degenerate)+$")
_RANKING_METHODS = ("best-of-n", "block-search", "vote", "steer")
_FILTERS_THAT_STEER_HAD = (("top_k", 0), ("min_p", 0), ("typical_p", 1))
_NATS_OF_CHOOSING = {round(log(n) - (n - 1) / n, 9) for n in range(2, 1025)}


def format_of(stored: Stored, latest: int, path: Path) -> int:
    """A file's format. A file of another program, or of a later release, is refused."""
    version = stored.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValuetreeError(f"{path} has no valid format_version, so valuetree did not write it")
    if version > latest:
        raise ValuetreeError(
            f"{path} has format {version}, and this release reads up to {latest}: upgrade valuetree"
        )
    return version


def manifest(stored: Stored, folder: Path) -> Stored:
    """The manifest of the checkpoint or the export in `folder`."""
    version = format_of(stored, CHECKPOINT_FORMAT, folder)
    run = folder.parent.parent
    new: Stored = stored | {"format_version": CHECKPOINT_FORMAT}
    if version == 1:
        scale = {"mean": new["reward_mean"], "std": new["reward_std"]}
        new["reward_parts"] = [{"name": new["reward"], "weight": 1, **scale}]
        steps = stored_config(run).get("steps")
        new["schedule"] = new.get("schedule") or (steps and (1, steps, 1.0))
    if version < 3 and not new.get("critic"):
        new["critic"] = _critic_record(new, folder)
    if version < 4 and _KNOWN_BY_BYTECODE.search(new["reward"]):
        new["reward_signature"] = None
    if new.get("eval_reward") is not None and not new.get("eval_parts"):
        # It is ranked by the raw reward, and only against others that are.
        new["eval_parts"] = [{"scored": 1, "mean": new["eval_reward"]}]
        new["eval_identity"] = f"{new.get('eval_identity')} raw"
    if run.name == "refit":
        for key in new.keys() & {"base_model", "reference_model", "critic_base_model"}:
            new[key] = new[key] and _following_its_run(new[key], run)
    return new


def _critic_record(manifest: Stored, folder: Path) -> Stored:
    """The price and the discount stay as stored, so that the critic decodes as it did."""
    settings = {}
    if folder.parent.name == "checkpoints" and not manifest.get("exported"):
        with suppress(ValuetreeError):
            settings = read_json(folder.parent.parent / "run.json").get("identity", {})
    # Only PPO has a KL coefficient. Away from its run, a refit looks like the PPO before it.
    has_policy = any(folder.glob("*.safetensors" if manifest.get("exported") else "policy/*"))
    by_ppo = "kl_coef" in settings if settings else has_policy
    is_ppo_step = by_ppo and manifest.get("policy_steps") is None
    strength = 0.0 if is_ppo_step else settings.get("critic_strength", 0.0)
    sampling = {  # Episodes sampled by `guided` had neither a temperature nor a top-p.
        "temperature": 1.0 if strength else settings.get("temperature", 1.0),
        "top_k": 0 if is_ppo_step else settings.get("critic_top_k", 0),
        "top_p": 1.0 if strength else settings.get("top_p", 1.0),
        "strength": strength,
    }
    return {
        "parts": manifest["reward_parts"],
        "includes_kl": is_ppo_step,
        "sampling": sampling if settings else {},
        "chat": manifest.get("turn", {}),
        **{key: manifest[key] for key in ("kl_coef", "gamma", "max_new_tokens", "ban_eos")},
    }


def _following_its_run(model: str, refit: Path) -> str:
    """A refit once named its run's copy of a model by a full path. The run may have moved."""
    path = Path(model)
    is_lost = path.is_absolute() and not path.exists()
    has_moved = is_lost and (refit.parent / path.name / ".copied-by-valuetree").exists()
    return f"../../../{path.name}" if has_moved else model


def unsaved_modules(trainer_state: Mapping[str, Any]) -> tuple[str, ...]:
    """The prefixes of the tensors that start afresh: format 1 had no all-token head."""
    return () if "token_head.up" in trainer_state else ("token_head.",)


def may_be_a_runs_only_base(export: Path) -> bool:
    """Runs took no copy of an export that they started from, when exports had format 2."""
    return read_json(export / "manifest.json").get("format_version") in (1, 2)


def differences(
    stored: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """The keys in which two identities differ. A key that was not stored was at its default."""
    was = {**defaults, **stored}
    changed = [key for key in was if not _is_same(key, was[key], current.get(key))]
    return changed or [key for key in current if key not in was and current[key]]


def _is_same(key: str, was: Any, now: Any) -> bool:
    """A server's weights may be known only by some log-probabilities, which rounding moves."""
    if key == "weights on the server" and isinstance(was, list) and isinstance(now, list):
        return all(abs(old - new) <= 0.25 for old, new in zip(was, now, strict=False))
    return was == now


def identity(stored: Stored, current: Mapping[str, Any]) -> Stored:
    """A generations file's identity. What it cannot tell is taken to be as in `current`."""
    new = dict(stored)
    if new and "weights on the server" in current:
        new.setdefault("weights on the server", current["weights on the server"])
    if new.pop("format_version", 1) > 1:
        return new
    reward = _DIGESTS.sub("", new.get("reward weights", ""))
    if reward and "reward dependencies" not in new:
        new["reward dependencies"] = current.get("reward dependencies")
        if new["method"] in _RANKING_METHODS and re.search(" [+-] ", new["reward weights"]):
            new["rule for ranking by a sum of rewards"] = "raw"
    is_same_name = reward == _DIGESTS.sub("", current.get("reward weights", ""))
    if is_same_name and _KNOWN_BY_BYTECODE.search(reward):
        new["reward weights"] = current["reward weights"]
    if new.get("method") == "steer" and current["method"].startswith("Steer "):
        new["method"] = current["method"]  # It has become examples/steer.py.
        new = dict(item for item in new.items() if item not in _FILTERS_THAT_STEER_HAD)
    return new


def length_to_go_on_at(stored_identity: Stored) -> int | None:
    """In format 1, chats too had 20 tokens by default."""
    was_default = stored_identity.get("max_new_tokens") == 20
    return 20 if was_default and stored_identity.get("format_version", 1) == 1 else None


def _is_false_bound(kl: float | None, holder: Stored) -> bool:
    """Format 1 summed KL(q, p) along a chosen text. That is a bound only where the sum was 0."""
    is_marked = kl is not None and holder.get("kl_is_bound")
    return bool(is_marked) and round(kl or 0, 9) not in _NATS_OF_CHOOSING


def figures(stored: Stored, version: int) -> Stored:
    """An unfinished file's row, or a summary in results.json."""
    if version > 1 or not _is_false_bound(stored.get("kl"), stored):
        return stored
    return stored | {"kl": None, "kl_is_bound": False}


def beside(stored: Stored, kind: str, path: Path) -> Stored:
    """What lies beside a generations file. It keeps its `format_version`, for `identity`."""
    if format_of(stored, RESULTS_FORMAT, path) > 1:
        return stored
    if kind == "kl" and any(_is_false_bound(kl, stored) for kl in stored.get("kl", {}).values()):
        return {}
    if kind == "meta":
        return {"model": stored.get("settings", {}).get("model")} | stored
    if kind == "values" and stored.get("scale"):
        only_part = {"name": "", "weight": 1} | stored["scale"]
        return stored | {"scale": {"parts": [only_part]} | stored["scale"]}
    if kind == "scores" and not stored.get("goals"):
        return stored | {"goals": stored.get("measures", {}).get("reward", {}).get("goals")}
    return stored


def choice(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record of one token's choice. `guided` once noted only the critic's advantages."""
    if "visits" in tree or "terms" in tree["children"][0]:
        return tree
    children = [child | {"terms": {"advantage": child["advantage"]}} for child in tree["children"]]
    return {**tree, "children": children}
