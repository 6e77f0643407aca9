"""`guided` inside vLLM 0.36. Nothing else imports this module, or vLLM.

vllm serve LARGE --logits-processors valuetree.vllm:Guided --additional-config '{"proxy": "RUN"}'
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from valuetree.config.settings import MIX_AS_TEXT, Dial, ModelSettings
from valuetree.decode.engine.jobs import GB
from valuetree.errors import ValuetreeError, brief
from valuetree.integrations.vllm_rows import SteeredRows
from valuetree.load import Models
from valuetree.models.loading import load_tokenizer
from valuetree.models.tokenization import Tokenization
from valuetree.networks import Networks
from valuetree.plan import guided_rule
from valuetree.runtime.devices import default_kv_budget
from valuetree.runtime.settings import Positive, Settings

_log = init_logger("vllm.valuetree")  # vLLM shows only the loggers under its own.
_Weight = Annotated[float, Field(ge=0, le=1000)]


class Asked(Settings):
    """What a request's `vllm_xargs` may set, within limits that keep it from harming others."""

    steer: bool = True
    ban_eos: bool | None = None
    dial: Dial | dict[str, Dial] | None = None
    strength: _Weight | None = None
    proxy_strength: _Weight | None = None
    branching: Annotated[int, Field(ge=1, le=1000)] | None = None
    confidence: Annotated[float, Field(gt=0, lt=1)] | None = None
    mix: Annotated[tuple[_Weight, ...] | None, MIX_AS_TEXT] = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """vLLM takes only flat values, so the dial of the proxy `warm` is `dial_warm`."""
        dials = {key[5:]: value for key, value in values.items() if key.startswith("dial_")}
        if dials and "dial" in values:
            raise ValuetreeError("give either dial or dial_NAME for each proxy, not both")
        return cls.pick({**values, "dial": dials} if dials else values)


class _Memory(Settings):
    kv_budget_gb: Positive | None = None


class Guided(LogitsProcessor):
    """Only its start may raise, since vLLM would die of an error at any later time."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        if vllm_config.speculative_config:
            raise ValuetreeError("valuetree cannot steer draft tokens: drop --speculative-config")
        config = vllm_config.additional_config
        models = _models(config, vllm_config.model_config, req_states.device)
        self._networks = Networks(models)
        self._states = req_states
        self._defaults = Asked.of(config)
        rule = guided_rule(self._networks, _as_flags(self._defaults))

        # After its own start, vLLM takes all the memory that is left.
        small = self._networks.small_models()
        rows = vllm_config.scheduler_config.max_num_seqs
        longest = min(vllm_config.model_config.max_model_len, small.window)
        asked_gb = _Memory.pick(config).kv_budget_gb
        budget = asked_gb * GB if asked_gb else default_kv_budget(req_states.device) / 2
        fitting = int(budget / sum(cache.position_bytes for cache in small.caches))
        room = max(min(rows * longest, fitting), 2)
        ends = models.tokenization.stop
        if not ends:
            raise ValuetreeError("the model has no end token, so no failed request could be ended")
        self._rows = SteeredRows(small, room, min(ends), _log.warning)
        self._rows.warm_up(rule, rows, longest, req_states.device)
        _log.info(f"the small models have room for {room:,} tokens; kv_budget_gb changes that")

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        """vLLM answers a ValueError with a 400. Other plug-ins' keys are left to them."""
        try:
            Asked.of(sampling_params.extra_args or {})
        except ValuetreeError as error:
            raise ValueError(f"vllm_xargs: {str(error).removeprefix('--')}") from None

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """A new request, or one that was preempted. Returns whether it is steered."""
        try:
            own = Asked.of(sampling_params.extra_args or {}).model_dump(exclude_unset=True)
            asked = self._defaults.model_copy(update=own)
            if not asked.steer:
                self._rows.release(req_idx)
                return False
            rule = guided_rule(self._networks, _as_flags(asked), _as_flags(self._defaults))
        except Exception as error:  # `validate_params` runs where the critic is not known.
            _log.warning(f"a request's settings do not suit the run, so it ends ({brief(error)})")
            rule = None
        self._rows.assign(req_idx, rule)
        return True

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        """Steer each row whose next token will be kept, which is not so within a prefill."""
        slots, positions = torch.stack([ctx.expanded_idx_mapping.long(), ctx.pos.long()]).tolist()
        texts = {}
        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            if position + 1 >= self._states.prefill_len.np[slot]:
                texts[row] = slot, self._states.all_token_ids.gpu[slot, : position + 1]
        self._rows.steer(logits, texts)
        return logits


def _as_flags(asked: Asked) -> dict[str, Any]:
    return asked.model_dump(exclude={"steer"}, exclude_none=True)


def _models(config: Mapping[str, Any], model: Any, device: torch.device) -> Models:
    """It never loads the large model, and reads that one's tokenizer only to compare it."""
    named = {key: config[key] for key in ("proxy", "critic", "dtype") if config.get(key)}
    if not named.keys() & {"proxy", "critic"}:
        raise ValuetreeError(
            """valuetree.vllm:Guided needs --additional-config '{"proxy": "RUN"}', or "critic\""""
        )
    placed = {"device": str(device), "trust_remote_code": model.trust_remote_code}
    settings = ModelSettings.parse(named | placed | {"model": model.tokenizer})
    revision = f"@{model.tokenizer_revision}" if model.tokenizer_revision else ""
    tokenizer = load_tokenizer(model.tokenizer + revision, settings)
    tokenization = Tokenization.from_configs(tokenizer, model.hf_config)
    return Models(settings, tokenizer=tokenizer, tokenization=tokenization)
