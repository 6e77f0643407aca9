"""Fitting a reward model: TRL's trainer learns from pairs, and transformers' from labels."""

import re
from collections.abc import Callable, Collection, Sequence
from math import ceil
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl import RewardConfig, RewardTrainer

from valuetree.data.judgements import Judgement
from valuetree.errors import ValuetreeError, out_of_memory
from valuetree.models.classifiers import sequence_classifier
from valuetree.models.loading import (
    adapter_config,
    load_model,
    load_model_config,
    load_tokenizer,
    loading,
)
from valuetree.models.structure import scorer_window
from valuetree.rewards.classifier import encode_text, was_cut
from valuetree.rewards.reward import RewardInput
from valuetree.runtime.console import progress, say, warn
from valuetree.runtime.devices import resolved
from valuetree.runtime.settings import Runtime
from valuetree.train.reward_settings import ROWS_PER_UPDATE, RewardSettings

_FEWEST_UPDATES = 80
_MOST_EPOCHS = 4


class _PairTrainer(RewardTrainer):
    def _send_telemetry(self) -> None:
        """TRL would report each training to the hub, which our users have not asked for."""


class _Progress(transformers.TrainerCallback):
    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance

    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        self.advance()


def fit_reward_model(
    settings: RewardSettings, rows: Sequence[Judgement], wanted: Collection[str]
) -> tuple[Any, Any]:
    """A model with all its weights trained, and its tokenizer. Pairs have no `wanted` labels."""
    runtime = resolved(settings.runtime)
    if torch.device(runtime.device).index:
        raise ValuetreeError("fit-reward uses the first GPU: choose one with CUDA_VISIBLE_DEVICES")
    say(f"training on {runtime.device} in {runtime.dtype}")
    transformers.set_seed(settings.seed)
    model = _with_one_output(settings.model, runtime)
    tokenizer = _tokenizer(settings, rows, model.config.get_text_config().vocab_size)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    dataset = _dataset(rows, wanted, tokenizer, scorer_window(model, tokenizer))

    updates = ceil(len(rows) / ROWS_PER_UPDATE)
    epochs = settings.epochs or min(_MOST_EPOCHS, ceil(_FEWEST_UPDATES / updates))
    options = _options(settings, runtime) | {"num_train_epochs": epochs}
    if wanted:
        model.config.problem_type = "multi_label_classification"  # A sigmoid on the one output.
        model.config.id2label = {0: "wanted"}
        model.config.label2id = {"wanted": 0}
        kind = transformers.Trainer
        arguments = transformers.TrainingArguments(**options)
    else:
        kind = _PairTrainer
        arguments = RewardConfig(**options, max_length=None, pad_to_multiple_of=None)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # TRL refuses the DataParallel of several.
    with (
        TemporaryDirectory() as arguments.output_dir,  # A trainer makes one, to save nothing in.
        progress("training", epochs * updates) as advance,
        out_of_memory("lower --batch_size, or use a smaller --model"),
    ):
        trainer = kind(
            model,
            arguments,
            train_dataset=dataset,
            processing_class=tokenizer,
            callbacks=[_Progress(advance)],
        )
        trainer.model_accepts_loss_kwargs = False  # A head's loss is a mean over its own batch.
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return model, tokenizer


def _tokenizer(settings: RewardSettings, rows: Sequence[Judgement], vocabulary: int) -> Any:
    tokenizer = load_tokenizer(settings.model, settings.runtime)
    tokenizer.truncation_side = "left"
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise ValuetreeError(f"{settings.model} has no token to pad with: choose another --model")
    if all(isinstance(text.prompt.content, str) for row in rows for text in row.texts):
        # Else it would later be given chats in a template that it has not been trained on.
        tokenizer.chat_template = None
    return tokenizer


def _with_one_output(name: str, runtime: Runtime) -> Any:
    """The model under a head with one output, which is new unless it had such a head."""
    if adapter_config(name):
        raise ValuetreeError(f"{name} is an adapter, and all weights are trained: merge it first")
    config = load_model_config(name, runtime)
    config.num_labels = 1
    config.problem_type = None
    kind = sequence_classifier(config)
    with loading(name), torch.device("meta"):
        if kind is transformers.AutoModelForSequenceClassification:
            empty = kind.from_config(config, trust_remote_code=runtime.trust_remote_code)
        else:
            empty = kind(config)
    body = f"{empty.base_model_prefix}."
    head = [key for key in empty.state_dict() if not key.startswith(body) or ".pooler." in key]
    old_head = f"(?!{re.escape(body)})"
    # The weights stay in fp32, whatever the precision of the products.
    exact = runtime.model_copy(update={"dtype": "float32"})
    model = load_model(
        name, exact, kind, head, old_head, config=config, ignore_mismatched_sizes=True
    )
    return model.requires_grad_(True)


def _dataset(
    rows: Sequence[Judgement], wanted: Collection[str], tokenizer: Any, window: int
) -> Dataset:
    """Tokenized as `--reward model:DIR` will do it. TRL's own way adds an end token."""
    examples = []
    cut = 0
    for row in rows:
        encoded = [encode_text(tokenizer, window, RewardInput(*text)) for text in row.texts]
        cut += sum(map(was_cut, encoded))
        ids = [each.input_ids for each in encoded]
        if wanted:
            examples.append({"input_ids": ids[0], "labels": [float(row.label in wanted)]})
        else:
            length = max(map(len, ids))  # Rows of like length share a batch.
            examples.append({"chosen_ids": ids[0], "rejected_ids": ids[1], "length": length})
    if cut:
        warn(f"{cut} texts overflow the model's window of {window} tokens, and lose their start")
    return Dataset.from_list(examples)


def _options(settings: RewardSettings, runtime: Runtime) -> dict[str, Any]:
    """What both trainers are told."""
    sizes = range(1, min(settings.batch_size, ROWS_PER_UPDATE) + 1)
    batch_size = max(size for size in sizes if ROWS_PER_UPDATE % size == 0)
    return {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": ROWS_PER_UPDATE // batch_size,
        "learning_rate": settings.learning_rate,
        "warmup_steps": 0.1,
        "train_sampling_strategy": "group_by_length",
        "activation_checkpointing": False,
        "remove_unused_columns": False,  # Some models take their labels among other keywords.
        "seed": settings.seed,
        "use_cpu": runtime.device == "cpu",
        "bf16": runtime.dtype == "bfloat16",
        "fp16": runtime.dtype == "float16",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
