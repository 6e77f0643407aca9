"""`valuetree fit-reward`: a reward model from preference pairs or labelled texts."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mode
from tempfile import gettempdir, mkdtemp
from typing import Any

from valuetree.commands import Values
from valuetree.data.judgements import Judgement, read_judgements, wanted_labels
from valuetree.data.splitting import Split, split_by_prompt
from valuetree.errors import ValuetreeError, brief, out_of_memory
from valuetree.metrics.accuracy import Accuracy, label_accuracy, pair_accuracy
from valuetree.metrics.intervals import mean_with_interval
from valuetree.rewards.reward import RewardInput, score_all
from valuetree.rewards.terms import Term
from valuetree.runtime.console import printable, say, warn
from valuetree.runtime.files import locked, refuse_missing_folder, sync
from valuetree.runtime.settings import Runtime, show_settings
from valuetree.train.reward_settings import RewardSettings

_FEWEST_ROWS = 10
_LOCK = ".lock"


def _read(settings: RewardSettings) -> tuple[Split, set[str]]:
    """The rows, and the labels that are to score high. Pairs have none."""
    rows = read_judgements(settings.data, settings.selection)
    if len(rows) < _FEWEST_ROWS:
        raise ValuetreeError(
            f"{settings.data} gives {len(rows)} usable rows: a reward model needs at least "
            f"{_FEWEST_ROWS}, and does better with hundreds"
        )
    are_pairs = rows[0].label is None
    if are_pairs and settings.label:
        raise ValuetreeError(f"{settings.data} holds pairs, which have no labels: drop --label")
    wanted = set() if are_pairs else wanted_labels(rows, settings.label)
    split = split_by_prompt(rows, settings.test_fraction, settings.seed)
    for name, side in (("training", split.training), ("held-out", split.held_out)):
        if wanted and len({row.label in wanted for row in side}) < 2:
            raise ValuetreeError(
                f"the {len(side)} {name} rows are all wanted or all unwanted: add rows of the "
                "rarer label, or change --test_fraction or --seed"
            )
    _describe(rows, split, wanted)
    return split, wanted


def _refuse_to_overwrite(folder: Path) -> None:
    """There is no --overwrite, since the runs trained on a reward go on reading its folder."""
    if folder.is_file() or any(path.name != _LOCK for path in folder.glob("*")):
        raise ValuetreeError(f"{folder} exists: choose another --output_dir, or delete it first")


def _form(rows: Sequence[Judgement]) -> str:
    """How most of the texts were read."""
    prompts = [row.texts[0].prompt.content for row in rows]
    plain = {True: "prompts and continuations", False: "texts with no prompt"}
    return mode(plain[bool(each)] if isinstance(each, str) else "chats" for each in prompts)


def _describe(rows: Sequence[Judgement], split: Split, wanted: set[str]) -> None:
    kind = "labelled rows" if wanted else "pairs"
    say(f"read {len(rows)} {kind} as {_form(rows)}, and held out {len(split.held_out)}")
    if wanted:
        high = sum(row.label in wanted for row in rows)
        others = sorted({str(row.label) for row in rows} - wanted)
        say(
            f"{high} rows are to score high ({', '.join(sorted(wanted))}), "
            f"and {len(rows) - high} low ({', '.join(others):.200})"
        )
    texts = [row.texts[0] for row in rows]
    joints = [text.prompt.text[-1:] + text.completion[:1] for text in texts]
    joined = [joint for joint in joints if joint.isascii() and len(joint.strip()) == 2]
    if 2 * len(joined) > len(rows):
        warn(
            "most prompts run into their answers with no space between: "
            "if they are requests to a chat model, pass --chat"
        )


def main(config: Values, flags: Values) -> None:
    """Train, save, and only then measure, so that no later failure can cost the model."""
    settings = RewardSettings.parse(flags)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValuetreeError("fit-reward runs in one process: start it without a launcher")
    refuse_missing_folder(settings.model)
    folder = Path(settings.output_dir).expanduser().resolve()
    _refuse_to_overwrite(folder)
    split, wanted = _read(settings)

    from valuetree.train.reward_model import fit_reward_model

    show_settings(settings)
    with _claimed(folder):
        model, tokenizer = fit_reward_model(settings, split.training, wanted)
        _move_in(_saved(model, tokenizer, folder), folder)
    del model
    say(f"wrote {settings.output_dir}")
    try:
        accuracy = _measure(folder, settings.runtime, split, wanted)
    except Exception as error:
        cause = error if isinstance(error, ValuetreeError) else brief(error)
        raise ValuetreeError(f"the model is in {folder}, but has no accuracy: {cause}") from error
    _report(accuracy, split, settings.output_dir)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Hold the empty folder. All is written inside it, since it may be a mount point."""
    is_new = not folder.exists()
    with locked(folder / _LOCK, folder):
        try:
            _refuse_to_overwrite(folder)
            yield
        finally:
            with suppress(OSError):
                (folder / _LOCK).unlink()
                if is_new:
                    folder.rmdir()  # Only if training has left nothing.


def _saved(model: Any, tokenizer: Any, folder: Path) -> Path:
    """A new folder with the model: within `folder` or, if that fails, wherever there is room."""
    from valuetree.models.loading import quietly

    failures = []
    for parent in (folder, folder.parent, Path(gettempdir())):
        place = None
        try:
            place = Path(mkdtemp(prefix="reward-model-", dir=parent))
            with quietly():
                model.save_pretrained(place)
                tokenizer.save_pretrained(place)
            for path in place.iterdir():
                sync(path)
        except Exception as error:  # safetensors and tokenizers raise no OSError on a full disk.
            failures.append(f"cannot write {folder} ({brief(error)})")
            if place:
                shutil.rmtree(place, ignore_errors=True)
            continue
        if failures:
            raise ValuetreeError(f"{failures[0]}, so the trained model is in {place}")
        return place
    raise ValuetreeError(f"{failures[0]}, and no other folder has room for the trained model")


def _move_in(saved: Path, folder: Path) -> None:
    """Put the files in place, with the config last: without it, nothing loads the others."""
    files = sorted(saved.iterdir(), key=lambda path: path.name == "config.json")
    try:
        for path in files:
            if (folder / path.name).exists():
                raise FileExistsError(f"{path.name} has appeared there")
        for path in files:
            path.rename(folder / path.name)
        saved.rmdir()
        sync(folder)
    except OSError as error:
        raise ValuetreeError(
            f"cannot move the trained model into {folder} ({error}), so its files are in {saved}"
        ) from error


def _measure(folder: Path, runtime: Runtime, split: Split, wanted: set[str]) -> Accuracy:
    """By the same code that `--reward model:DIR` runs."""
    from valuetree.rewards.classifier import Classifier

    reward = Classifier(Term("model", str(folder), "", f"model:{folder}"), runtime)
    texts = [RewardInput(*text) for row in split.held_out for text in row.texts]
    with out_of_memory("use a smaller --model"):
        scores = [score.value for score in score_all(reward, texts, "scoring held-out rows")]
    return label_accuracy(split, scores, wanted) if wanted else pair_accuracy(split, scores)


def _report(accuracy: Accuracy, split: Split, folder: str) -> None:
    mean, interval = mean_with_interval(accuracy.hits, split.groups)
    spread = f" [{interval[0]:.1%}, {interval[1]:.1%}]" if interval else ""
    print(f"held-out accuracy: {mean:.1%}{spread} on {len(accuracy.hits)} rows")
    for name, share in accuracy.baselines.items():
        print(f"{name}: {share:.1%}")
    command = _next_command(folder, _form(split.training), accuracy.threshold)
    print(f"next: {printable(command)}", flush=True)
    if accuracy.warning:
        warn(accuracy.warning)


def _next_command(folder: str, form: str, threshold: float) -> str:
    """A training that gives the reward its texts in the form that it has learnt."""
    reward = f"model:{folder}"
    if form == "texts with no prompt":
        reward += "@completion"
    words = ["valuetree", "train", "--model", "MODEL", "--prompts", "FILE", "--reward", reward]
    words += ["--goal_threshold", f"{round(threshold, 2):g}"]
    if form == "chats":
        words += ["--chat", "--max_new_tokens", "64"]
    return shlex.join([*words, "--output_dir", "RUN"])
