"""Numbers that identify a person, where their shape or their checksum shows it."""

import re
from collections.abc import Iterator

from pytest_torchcrash.redaction.spans import Category, Span

_ALONE, _ENDS = r"(?<![\w.+/-])", r"(?![\w-]|\.\d)"
_BY_SHAPE = re.compile(
    rf"(?=[\d+(]){_ALONE}"
    r"(?:\d{3}-\d\d-\d{4}"  # a social security number of the US
    r"|\+[1-9]\d{0,2}(?:[ -]\(?\d{2,4}\)?){1,3}[ -]\d{4,7}"  # a telephone number
    rf"|\([2-9]\d\d\) \d{{3}}-\d{{4}}|[2-9]\d\d-\d{{3}}-\d{{4}}){_ENDS}"
)
_CARD = re.compile(
    rf"(?=[2-6]){_ALONE}(?:[2-6]\d{{3}}(?:[ -]?\d{{4}}){{3}}|3[47]\d{{13}}){_ENDS}(?! (?i:bytes))"
)
_IBAN = re.compile(
    rf"(?=[A-Z]{{2}}\d){_ALONE}[A-Z]{{2}}\d\d(?: ?[A-Z\d]{{4}}){{3,7}}(?: ?\d{{1,3}})?\b"
)


def find(text: str) -> Iterator[Span]:
    found = [
        *_BY_SHAPE.finditer(text),
        *(each for each in _CARD.finditer(text) if _passes_luhn(each[0])),
        *(each for each in _IBAN.finditer(text) if _is_iban(each[0])),
    ]
    return (Span(*each.span(), Category.NUMBER) for each in found)


def _passes_luhn(number: str) -> bool:
    digits = [int(each) for each in reversed(number) if each.isdigit()]
    doubled = (sum(divmod(2 * each, 10)) for each in digits[1::2])
    return (sum(digits[::2]) + sum(doubled)) % 10 == 0


def _is_iban(number: str) -> bool:
    moved = (number[4:] + number[:4]).replace(" ", "")
    return int("".join(str(int(each, 36)) for each in moved)) % 97 == 1
