"""Plain beside steered text, for a terminal or a notebook, with tokens tinted by the steering."""

from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from valuetree.decode.draw_rule import SamplingParams
from valuetree.decode.engine.jobs import Finished, Job, Roles
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.errors import ValuetreeError
from valuetree.plan import Plan
from valuetree.runtime.console import printable_lines

FULL_TINT = 3.0
"""The nats of log q - log p at which a token's tint is deepest."""
_RAISED = (45, 130, 210)
_LOWERED = (230, 115, 15)


def sampling_of(method: Method) -> dict[str, Any]:
    """The temperature and filters of a method, for the plain samples that it is compared with."""
    is_sampler = isinstance(method, SamplingParams | Guided)
    return method.model_dump(include=set(SamplingParams.model_fields)) if is_sampler else {}


def show(plan: Plan) -> None:
    """Print the first prompt's completion by the untrained model, and by the plan's method."""
    models = plan.models
    if models.gives_only_text:
        raise ValuetreeError("show needs the server's tokens, and this one gives only text")
    method = plan.settings.method
    untrained = plan.settings.roles.untrained or plan.settings.roles.policy.base
    sampling = method if isinstance(method, Greedy) else Sample(**sampling_of(method))
    plain = replace(plan.settings, method=sampling, roles=Roles(untrained), measures_kl=False)
    steered = replace(plan.settings, notes_log_ratios=True)
    task = plan.tasks[0]
    jobs = [Job(plain, 0, task), Job(steered, 0, task)]  # With one seed, they part where steered.
    finished = {each.job: each for each in plan.networks.engine.finished(jobs)}
    before, after = (finished[job] for job in jobs)

    pieces = models.tokenization.pieces(task.ids, after.tokens, task.completion(after.tokens))
    styles = list(map(_tint, after.log_ratios)) or [""] * len(pieces)
    tinted = Text.assemble(*zip(map(printable_lines, pieces), styles, strict=True))
    columns = (Column(name, ratio=1, overflow="fold") for name in ("Plain", _heading(after)))
    table = Table(*columns, box=box.SIMPLE_HEAD, expand=True, show_edge=False)
    table.add_row(Text(printable_lines(task.completion(before.tokens))), tinted)
    Console().print(table)


def _heading(steered: Finished) -> str:
    if steered.divergence is None:
        return "Steered"
    bound = "at most " if steered.divergence.is_bound else ""
    return f"Steered, KL {bound}{steered.divergence.nats:.1f} nats"


def _tint(log_ratio: float) -> str:
    """The report's colours over white, with dark letters, so that any background will do."""
    opacity = 0.52 * min(abs(log_ratio) / FULL_TINT, 1)
    colour = _RAISED if log_ratio > 0 else _LOWERED
    red, green, blue = (round(255 + opacity * (part - 255)) for part in colour)
    return f"#1d2430 on rgb({red},{green},{blue})" if opacity > 0.05 else ""
