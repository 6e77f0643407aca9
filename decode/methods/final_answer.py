"""The answer that a text gives, spelt so that equal numbers are equal texts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

import regex

_HAN_DIGITS = "〇零一二两三四五六七八九"
_HAN_UNITS = "十百千万萬亿億"
_RESPELLINGS = [
    (r"[−–]", "-"),
    (r"[⁄∕]", "/"),
    (r"٫", "."),
    (r"٬|\{,\}|,\\!", ","),
    (r"(?<=\d)(?:\\[,; ]|['’])(?=\d{3})", " "),
    (r"\\?\p{Sc}|\\(?=%)", ""),
    (r"\\[dt]?frac\s*(?:\{\s*(-?[\d.]+)\s*\}|(\d))\s*(?:\{\s*([\d.]+)\s*\}|(\d))", r" \1\2/\3\4"),
    (r"(?<=\d)\s*(?:\\times|\\cdot|[×x*])\s*10\^\{?(-?\d+)(?:\})?", r"e\1"),
]
_DECIMAL = r"""
    [1-9]\d{0,2} (?:\.\d{3})+ ,\d+ | [1-9]\d{0,2} (?:\.\d{3}){2,} (?!\d)   # 1.234,5 and 1.234.567
  | (?!0)\d{1,3} (?:(?:,\d\d)*(?:,\d{3})+ | (?:\ \d{3})+(?:,\d+)?) (?!\d) (?:\.\d+)?
  | (?<!\d,) \d+,\d+ (?![\d]|,\d)                                        # 2,5 but not 1,2,3
  | \d+ (?:\.\d+)?
  | (?<![\w.]) \.\d+
"""
_NUMBER = regex.compile(
    rf"""
    (?<![\p{{Latin}}\p{{Greek}}\p{{Cyrillic}}\d_]|\d\.)   # Not the tail of a name, as in H2O.
    (?P<sign>-(?:\ (?=\d+/))?)?
    (?:(?P<whole>\d+)\ +(?=\d+/\d))?
    (?P<number>{_DECIMAL})
    (?:[eE](?P<tens>[+-]?\d{{1,3}})(?!\d) | \^\{{?(?P<power>-?\d{{1,2}})(?!\d)\}}?)?
    (?:\ ?/\ ?(?P<divisor>\d+(?:\.\d+)?))?
    (?P<han>[{_HAN_UNITS}](?:\d*[{_HAN_UNITS}])*\d*)?
    (?P<percent>\ ?%)?
    """,
    regex.VERBOSE,
)
_HAN_NUMERAL = regex.compile(f"[{_HAN_DIGITS}十][{_HAN_DIGITS}{_HAN_UNITS}]*")
_BOXED = regex.compile(r"\\boxed\s*(\{((?:[^{}]++|(?1))*)\})")
_SYMBOLIC = regex.compile(r"\\(?:sqrt|pi|[dt]?frac|infty)|[√π(\[+]")


def answers_in(texts: Sequence[str], pattern: str | None) -> list[str | None]:
    """Each text's answer. 50% counts as 50, or as 0.5 if more of the texts say that."""
    answers = [answer_in(text, pattern) for text in texts]
    counts = Counter(answers)
    merged: dict[str | None, str] = {}
    for answer in counts:
        if answer and re.fullmatch(r"-?[\d./]+%", answer):
            with suppress(ValueError, ZeroDivisionError):
                share = _spelt(Fraction(answer[:-1]) / 100)
                merged[answer] = max(answer[:-1], share, key=counts.__getitem__)
    return [merged.get(answer, answer) for answer in answers]


def answer_in(text: str, pattern: str | None) -> str | None:
    """The last match of a pattern. With none, the last `\\boxed{}`, or else the last number."""
    if pattern:
        matches = list(re.finditer(pattern, text))
        if not matches:
            return None
        groups = (group for group in matches[-1].groups() if group is not None)
        answer = next(groups, matches[-1].group()).strip()
        plain = _respelt(answer).strip().removesuffix(".")
        is_number = _NUMBER.fullmatch(plain) or _HAN_NUMERAL.fullmatch(plain)
        return _last_number(plain) if is_number else answer
    text = _respelt(text)
    boxed = [content for _, content in _BOXED.findall(text) if content.strip()]
    if not boxed:
        return _last_number(text)
    number = None if _SYMBOLIC.search(boxed[-1]) else _last_number(boxed[-1])
    return number or "".join(boxed[-1].split())


def _respelt(text: str) -> str:
    """With ASCII digits and signs, no currency signs, and LaTeX's fractions as 1/2."""
    text = regex.sub(r"[¼-¾⅐-⅞]", r" \g<0>", text)  # Else 1½ would become 11/2.
    text = regex.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", text.replace("，", "、"))  # That comma parts clauses.
    text = regex.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0], 0)), text)
    for written, plain in _RESPELLINGS:
        text = regex.sub(written, plain, text)
    return text


def _last_number(text: str) -> str | None:
    # The power of a unit, as in 12 cm^2, is no answer.
    matches = list(_NUMBER.finditer(regex.sub(r"(?<!\d)\^\{?-?\d+", "", text)))
    # Han numerals are also in ordinary words, so they count only where there are no digits.
    numerals = _HAN_NUMERAL.findall(text)
    if not matches and not numerals:
        return None
    try:
        if not matches:
            return _spelt(_han_value(list(numerals[-1])))
        return _spelt(_value(matches[-1])) + ("%" if matches[-1]["percent"] else "")
    except (ValueError, ZeroDivisionError):  # Thousands of digits, or 1/0.
        return matches[-1][0] if matches else numerals[-1]


def _value(match: regex.Match) -> Fraction:
    value = _decimal(match["number"]) ** int(match["power"] or 1)
    value *= Fraction(10) ** int(match["tens"] or 0)
    value /= Fraction(match["divisor"] or 1)
    if match["whole"] and value < 1:  # 1 1/2, but not a number that stands before 7/2.
        value += int(match["whole"])
    if match["han"]:
        value = _han_value([str(value), *regex.findall(r"\d+|.", match["han"])])
    return -value if match["sign"] else value


def _decimal(text: str) -> Fraction:
    """A comma groups thousands if it can, and is otherwise a decimal point."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?", text):
        return Fraction(text.replace(",", ""))
    if "," in text or text.count(".") > 1:
        text = text.replace(".", "").replace(",", ".")
    return Fraction(text.replace(" ", ""))


def _han_value(symbols: Sequence[str]) -> Fraction:
    """Of numerals such as 四十二 and 3万5千. A symbol is one character, or a number in digits."""
    total = pending = Fraction(0)
    for symbol in symbols:
        if symbol[0].isascii():
            pending = Fraction(symbol)
            continue
        size = 2 if symbol == "两" else int(unicodedata.numeric(symbol))
        if size < 10:
            pending = pending * 10 + size
            continue
        if size < 10_000:
            total += (pending or 1) * size
        else:  # It multiplies all that has come since a larger unit.
            smaller = total % size
            total += (smaller + pending) * size - smaller
        pending = Fraction(0)
    return total + pending


def _spelt(value: Fraction) -> str:
    """As a decimal where a short one is exact, and otherwise as a fraction in lowest terms."""
    if value.denominator > 1 and 10**15 % value.denominator == 0:
        digits = str(int(abs(value) * 10**15)).zfill(16)
        sign = "-" if value < 0 else ""
        return f"{sign}{digits[:-15]}.{digits[-15:].rstrip('0')}"
    return str(value)
