"""Ranking evaluations in which some texts had no score."""

from hypothesis import given
from hypothesis import strategies as st

from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale
from valuetree.storage.manifest import PartScale
from valuetree.storage.ratings import Rating, merits
from valuetree.train.held_out import rate_parts

SCALE = Scale(
    [
        PartScale(name="wide", weight=1, mean=0, std=100),
        PartScale(name="narrow", weight=-1, mean=0, std=0.1),
    ]
)


def rating(texts):
    return Rating(0, "prompts", rate_parts([Score(0, parts=parts) for parts in texts], SCALE))


def test_parts_count_by_their_deviations_and_not_by_their_raw_sizes():
    wide, narrow = merits([rating([(50, 0)]), rating([(0, -0.1)])])
    assert (wide[0], narrow[0]) == (0.5, 1)


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(-9, 9)), min_size=1), st.data())
def test_losing_a_score_always_ranks_lower(texts, data):
    text = data.draw(st.integers(0, len(texts) - 1))
    part = data.draw(st.integers(0, 1))
    lost = [list(parts) for parts in texts]
    lost[text][part] = None
    whole, lacking = merits([rating(texts), rating(lost)])
    assert whole > lacking


def test_one_missing_score_does_not_outweigh_a_far_better_policy():
    better, worse = merits([rating([(90, 0)] * 9 + [(None, 0)]), rating([(10, 0)] * 10)])
    assert better > worse
