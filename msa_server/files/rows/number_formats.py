"""A cell's value as its number format shows it."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

# A quoted text, an escaped character, a currency, another bracket, padding, a date's field, or any one character.
_TOKEN = re.compile(
    r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*]|\[[^]]*]|[_*].|(General|AM/PM|y{1,4}|m{1,4}|d{1,4}|hh|ss|.)',
    re.DOTALL | re.IGNORECASE,
)
# The default formats for dates follow each reader's region, so they are written in the one order that isn't ambiguous.
_REGIONAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_NAMED_FIELDS = {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_DIGITS = "0#?"
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


class _Token(NamedTuple):
    text: str
    is_literal: bool


def shown(value: object, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.time):
        return _moment(datetime.datetime.combine(datetime.date.min, value), number_format)
    if isinstance(value, datetime.datetime):
        return _moment(value, number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in number_format else "")
    return str(value)


def _moment(value: datetime.datetime, number_format: str) -> str:
    tokens = _sections(_REGIONAL_DATES.get(number_format.lower(), number_format))[0]
    codes = ["" if token.is_literal else token.text.lower() for token in tokens]
    fields = [(at, code) for at, code in enumerate(codes) if code[:1] in tuple("ymdhs")]
    if not fields:
        return value.isoformat(" ")
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    texts = [value.strftime("%p") if code == "am/pm" else token.text for code, token in zip(codes, tokens, strict=True)]
    for index, (at, code) in enumerate(fields):
        before = fields[index - 1][1][0] if index else ""
        after = fields[index + 1][1][0] if index + 1 < len(fields) else ""
        if code in _NAMED_FIELDS:
            texts[at] = value.strftime(_NAMED_FIELDS[code])
        elif code[0] == "m" and (before == "h" or after == "s"):
            texts[at] = str(value.minute).zfill(len(code))
        else:
            texts[at] = str(numbers[code[0]]).zfill(len(code))
    return "".join(texts)


@lru_cache(1024)
def _sections(number_format: str) -> list[list[_Token]]:
    """For positive numbers, and then perhaps for negative ones and for zero."""
    sections: list[list[_Token]] = [[]]
    for match in _TOKEN.finditer(number_format):
        if match[4] == ";":
            sections.append([])
        elif match.lastindex:
            sections[-1].append(_Token(match[match.lastindex], is_literal=match.lastindex != 4))
    return sections


def _number(value: float, number_format: str) -> str:
    general = f"{value:.15g}"
    # Conditions such as [<=9999] choose among the sections by other rules.
    if number_format.lower() in ("general", "@", "") or re.search(r"\[[<>=]", number_format):
        return general
    sections = _sections(number_format)
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = sections[index]
    places = [at for at, token in enumerate(tokens) if not token.is_literal and token.text in (*_DIGITS, "General")]
    if not places:
        return "".join(token.text for token in tokens).strip() or general

    end = places[-1] + 1
    scale = 100 ** sum(token == ("%", False) for token in tokens)
    number = abs(Decimal(general)) * scale
    # Each comma after the last digit divides by a thousand.
    while tokens[end : end + 1] == [(",", False)]:
        number /= 1000
        end += 1
    start = places[0] - (tokens[places[0] - 1 : places[0]] == [(".", False)])
    before = "".join(token.text for token in tokens[:start])
    after = "".join(token.text for token in tokens[end:])
    digits = _digits(number, "".join(token.text for token in tokens[start : places[-1] + 1]))
    # A format may show a negative number only by its colour, which text hasn't.
    is_marked = index == 1 and bool(re.search(r"[-(\u2212]", before + after))
    return f"{'-' if value < 0 and not is_marked else ''}{before}{digits}{after}".strip()


def _digits(number: Decimal, pattern: str) -> str:
    if pattern == "General":
        return f"{float(number):.15g}"
    if "/" in pattern and "?" in pattern:
        whole, rest = divmod(Fraction(number).limit_denominator(10 ** len(pattern.partition("/")[2].strip()) - 1), 1)
        return " ".join(str(part) for part in (whole, rest) if part) or "0"
    whole_pattern, _, fraction_pattern = re.split("[Ee]", pattern)[0].partition(".")
    decimals = sum(map(fraction_pattern.count, _DIGITS))
    if re.search("[Ee][-+]", pattern):
        return f"{float(number):.{decimals}E}"
    integer, _, fraction = f"{number.quantize(Decimal(10) ** -decimals, context=_EXACT):f}".partition(".")
    fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
    integer = f"{int(integer):,}" if "," in whole_pattern else _filled(whole_pattern, integer)
    return f"{integer}.{fraction}" if fraction else integer


def _filled(pattern: str, integer: str) -> str:
    """Puts the digits into a pattern such as 000-0000, from the right."""
    digits = list(integer)
    shown = []
    for character in reversed(pattern):
        if character not in _DIGITS:
            shown.append(character)
        elif digits or character == "0":
            shown.append(digits.pop() if digits else "0")
    return "".join([*digits, *reversed(shown)])
