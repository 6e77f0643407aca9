"""Telling loops from text that repeats itself for a reason."""

import pytest

from valuetree.data.degeneracy import is_degenerate


def test_degenerate_text():
    assert all(
        map(is_degenerate, [" ", "end.\n\n\nNext", "I really enjoyed it. I really enjoyed it. I"])
    )
    assert not any(map(is_degenerate, ["Yes.", "One paragraph.\n\nAnd the next, and the last."]))


@pytest.mark.parametrize(
    "text",
    [
        "an extensive and extensive and extensive catalogue",
        "He pays 3 * 4 = 12 dollars. He pays 3 * 4 = 12 dollars.",
        " ".join(f"In step {n} we look at the result once more." for n in range(6)),
        "很好" * 8,
        "故事很好看，我非常喜欢这本书，我非常喜欢这本书，我非常喜欢这本书。",
        "ありがとうございます" * 3,
        "ดีมาก" * 6,
    ],
)
def test_a_loop_is_seen_in_any_script(text):
    assert is_degenerate(text)


@pytest.mark.parametrize(
    "text",
    [
        "The number of red pens in the box is 6 * 4 = <<6*4=24>>24.\n"
        "The number of blue pens in the box is 24 / 3 = <<24/3=8>>8.\n"
        "The number of pens in the box is 24 + 8 = <<24+8=32>>32.\n#### 32",
        "Ann keeps 90 - 12 - 30 - 8 = $<<90-12-30-8=40>>40.\n#### 40",
        "这家店的面条很好吃，这家店的服务也不错，下次还会再来。",
        "朝はパンを食べています。昼は本を読んでいます。夜は音楽を聞いています。",
        "วันนี้อากาศดีมาก เราจึงไปเดินเล่นที่สวนและกินข้าวที่ร้านใกล้บ้าน",
        "यह किताब बहुत अच्छी है और इसकी कहानी सबको पसंद आती है।",
    ],
)
def test_worked_sums_and_ordinary_sentences_are_no_loops(text):
    assert not is_degenerate(text)
