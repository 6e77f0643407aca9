"""Searching for the gentlest level of steering that will do. A level multiplies the dial."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from valuetree.errors import ValuetreeError

_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
_REFINEMENTS = 2


class Trial(NamedTuple):
    """What one level gave."""

    level: float
    rate: float
    kl: float


class Aim(NamedTuple):
    """A goal rate in percent, a KL budget in nats, or both."""

    rate: float | None
    kl: float | None

    def is_affordable(self, trial: Trial) -> bool:
        """Whether the trial keeps to the budget, if there is one."""
        return self.kl is None or trial.kl <= self.kl

    def is_reached(self, trial: Trial) -> bool:
        """Whether the trial meets the rate, if there is one."""
        return self.rate is not None and trial.rate >= self.rate

    def is_far_enough(self, trial: Trial) -> bool:
        """Whether no stronger level need be tried."""
        return self.is_reached(trial) or not self.is_affordable(trial)


def search(aim: Aim, attempt: Callable[[float], Trial]) -> list[Trial]:
    """Raise the level until it is far enough, and then halve the last step a few times."""
    trials: list[Trial] = []
    for level in _LEVELS:
        trials.append(attempt(level))
        if aim.is_far_enough(trials[-1]):
            break
    if len(trials) == 1 or not aim.is_far_enough(trials[-1]):
        return trials
    low, high = trials[-2].level, trials[-1].level
    for _ in range(_REFINEMENTS):
        trials.append(attempt((low + high) / 2))
        if aim.is_far_enough(trials[-1]):
            high = trials[-1].level
        else:
            low = trials[-1].level
    return sorted(trials)


def choose(aim: Aim, trials: Sequence[Trial]) -> Trial:
    """The gentlest that meets the rate or, with only a budget, that does best within it."""
    unsteered = trials[0]
    affordable = [trial for trial in trials if aim.is_affordable(trial)]
    if not affordable:
        raise ValuetreeError(
            f"no dial will do: with no steering at all the KL is {unsteered.kl:.1f} nats, "
            "from the policy's training or the temperature, so raise --kl_budget"
        )
    best = max(affordable, key=lambda trial: (trial.rate, -trial.level))
    reached = [trial for trial in affordable if aim.is_reached(trial)]
    if reached:
        return reached[0]
    if aim.rate is None and (best.rate > unsteered.rate or unsteered.rate == 100):
        return best
    found = f"the best gave {best.rate:.0f}% at {best.kl:.1f} nats"
    if len(affordable) < len(trials):
        why = "stronger steering costs more than --kl_budget, so raise that or ask for less"
    elif best.rate <= unsteered.rate:
        why = "steering did not help, so check that the run was trained for this goal"
    else:
        why = "no dial up to 3 did better, so train the run further, or reword the instruction"
    raise ValuetreeError(f"no dial will do: {found}, and {why}")
