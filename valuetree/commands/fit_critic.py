"""`valuetree fit-critic`: a training whose policy is frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from valuetree.commands import Values, train
from valuetree.config.layers import complete, layered, values_for
from valuetree.decode.draw_rule import SamplingParams
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import stored_terms
from valuetree.storage.checkpoints import REFIT, open_checkpoint
from valuetree.train.settings import CriticSettings


def main(config: Values, flags: Values) -> None:
    """Fit the critic, or resume, to the last step."""
    train.run_training(critic_settings(complete(layered(values_for("fit-critic", config), flags))))


def critic_settings(values: Mapping[str, Any]) -> CriticSettings:
    """What is not given comes from the checkpoint, and the result goes inside its run."""
    if not values.get("checkpoint"):
        return CriticSettings.parse(values)
    if values.get("model"):
        raise ValuetreeError("give either --checkpoint DIR or --model ID")
    checkpoint = open_checkpoint(values["checkpoint"])
    manifest = checkpoint.manifest
    defaults = manifest.turn.flat()
    defaults.update(ban_eos=manifest.ban_eos, max_new_tokens=manifest.max_new_tokens)
    if values.get("reward") in (None, manifest.reward):
        defaults["goal_threshold"] = manifest.goal_threshold
        top_p = SamplingParams.parse({"top_p": values.get("top_p", 1)}).top_p
        if top_p == 1:  # A goal critic takes no other.
            defaults["critic_target"] = manifest.critic.target
    if not values.get("reward"):
        stored_terms(manifest.reward, manifest.reward_terms)  # It refuses Python code.
        defaults["reward"] = manifest.reward
    if not manifest.exported:
        defaults["output_dir"] = checkpoint.run / REFIT
    settings = CriticSettings.parse({**defaults, **values})
    if Path(settings.output_dir).resolve() == checkpoint.run.resolve():
        raise ValuetreeError(
            "the new critic needs an --output_dir of its own, "
            "apart from the run that it starts from"
        )
    return settings
