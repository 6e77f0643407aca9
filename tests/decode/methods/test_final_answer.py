"""Reading the answer of a text, for `vote`."""

import pytest

from valuetree.decode.methods.final_answer import answer_in, answers_in

SPELLINGS = {
    "42": [
        *("答案是42。", "答えは４２です", "답은42입니다", "الجواب ٤٢", "उत्तर ४२", "คำตอบคือ42"),
        *("答案是四十二", "042", "84/2", "**42**.", "Rs.42", "42 cm²", "42 m^2", "先得3，42"),
        *(r"\boxed{42} after 3 steps", r"\boxed{x = 42}", r"\boxed{42\text{ m}}", "1,2,42"),
    ],
    "0.5": ["1/2", "0.50", "is .5", "½", r"\frac{1}{2}", r"\boxed{\dfrac12}", "0,5", "5e-1", "2/4"],
    "2.5": ["$2.50", "2 1/2", "2½", r"2\frac{1}{2}", "2,50 €", "5 / 2", "٢٫٥"],
    "-0.75": ["-3/4", "−0.75", r"-\frac{3}{4}", r"\frac{-3}{4}", "-$0.75", "答案是-0.75"],
    "1200000": [
        *("1,200,000", "1 200 000", "1.200.000", "12,00,000", r"1{,}200{,}000", r"1\,200\,000"),
        *("1.2e6", r"1.2 \times 10^{6}", "1.2×10⁶", "120万", "一百二十万", "1'200'000"),
    ],
    "1234.5": ["1,234.5", "1.234,50", "1 234,5"],
    "35000": ["3万5千", "3.5万", "三万五千"],
    "1/3": ["2/6", r"\boxed{\frac{1}{3}}"],
    "8": ["2^3", "2³", "5-8", "from 3, 8"],
    r"2\sqrt{3}": [r"\boxed{2 \sqrt{3}}"],
    "1/0": ["1/0"],
    None: ["H2O", "none", r"\boxed{}"],
}


@pytest.mark.parametrize("answer", SPELLINGS)
def test_a_number_is_one_answer_however_it_is_written(answer):
    texts = SPELLINGS[answer]
    assert {text: answer_in(text, None) for text in texts} == dict.fromkeys(texts, answer)


def test_a_patterns_match_goes_by_value_only_if_it_is_a_number():
    texts = ["A: 1/2", "A: $0.50.", "A: room 5", "B: 1"]
    assert answers_in(texts, "A: (.*)") == ["0.5", "0.5", "room 5", None]


def test_a_percentage_joins_the_form_that_other_texts_use():
    assert answers_in(["50%", "50", "7"], None) == ["50", "50", "7"]
    assert answers_in([r"50\%", "1/2", "7"], None) == ["0.5", "0.5", "7"]


def test_a_number_too_long_to_convert_is_still_an_answer():
    assert answer_in("9" * 5000, None) == "9" * 5000
