"""A span of text to redact, and its category.

Every pattern in this package bounds each repetition that something follows, or can start only
once in a run of the characters that it repeats. That is what keeps redaction linear.
"""

import enum
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# The start of a word, also behind a spelled-out "\n", colour code or "%20".
START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=\[\dm)|(?<=[\[;]\d\dm)|(?<=%[23][0-9A-F]))"


class Category(enum.Enum):
    """Of two spans that start together, the earlier kind wins. The value is for the reader."""

    KEY = "private keys"
    URL_CREDENTIALS = "URL credentials"
    SECRET = "tokens, keys and passwords"
    EMAIL = "e-mail addresses"
    NUMBER = "personal numbers"
    HOME = "home directories"
    ADDRESS = "network addresses"
    USER = "user names"
    HOST = "host names"


class Span(NamedTuple):
    start: int
    end: int
    kind: Category


def matching(patterns: Iterable[re.Pattern[str]], text: str, kind: Category) -> Iterator[Span]:
    """The first group of each match."""
    for pattern in patterns:
        for found in pattern.finditer(text):
            yield Span(*found.span(1), kind)


def is_quoted(code: str, position: int) -> bool:
    """Whether a string or a comment may have begun on this line. In doubt, it has."""
    line = code[max(0, position - 200) : position].rpartition("\n")[2]
    return "#" in line or line.count('"') % 2 == 1 or line.count("'") % 2 == 1


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    rank = {kind: index for index, kind in enumerate(Category)}
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, rank[span.kind])):
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
        elif (kept[-1].kind, span.kind) != (
            Category.URL_CREDENTIALS,
            Category.EMAIL,
        ):  # password@host.org
            kept[-1] = kept[-1]._replace(end=max(span.end, kept[-1].end))
    return kept
