"""Colour codes, pager prompts and Markdown: what was added to the text on its way to us."""

import html
import re

from pytest_torchcrash.logs import lines

_ESCAPE = r"(?:\x1b|\\(?:x1[bB]|0?33|e|u001[bB])|\^\[|<?ESC>?|#033|<0x1[bB]>|[␛←\ufffd])"
_COLOUR = re.compile(
    rf"{_ESCAPE}(?:\[[0-9;?]{{0,40}}[A-Za-z]|\(B)"
    r"|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"  # a link or a title
    r"|\[\d{1,3}(?:;\d{1,3}){0,12}m"  # the escape itself was lost in the paste
)
_PAGER = re.compile(
    r"[-–—]{1,3}Type .{0,20}?"  # noqa: RUF001
    r"(?:for more, q to quit, c to continue without paging|to continue, or q.{0,20}?to quit)"
    r"[-–—]{1,3}(?: ?[cq]$)?"  # noqa: RUF001
)
_MAY_HAVE_MARKDOWN = re.compile(r"[`*&“”\\\u00a0\ufeff]|\]\(http|^_|\[repeated ")
_FENCE = re.compile(r"^\s*`{3,}\w*$|^`{3,}|`{3,}$")
_AROUND = re.compile(r"(\s*)(\*{1,2}|_|`)(?!\*)(.*[^*])\2$")
_AT_AN_END = re.compile(r"^(?:\*\*|`)(?=[^*\s]|  )|(?<=[^*\s])(?:\*\*|`)$")
_DUNDER = re.compile(r"(?:(?<=[/\\])|(?<= in ))\*\*([a-z_]{1,30})\*\*")
_BOLD = re.compile(r"(?<![\w*])\*\*(\w[^*]{0,200}?)(?<=\S)\*\*(?![\w*])")
_LINK = re.compile(r"\[([^\[\]]{1,200})\]\(https?://[^()\s]{1,400}\)")
_ENTITY = re.compile(r"&(?:lt|gt|quot|amp|nbsp|#39|#x27);")
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")
_TYPOGRAPHY = str.maketrans({"“": '"', "”": '"', "\u00a0": " ", "\ufeff": ""})


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text) if "[" in text or "\x1b" in text else text


def without_markdown(text: str) -> str:
    if not _MAY_HAVE_MARKDOWN.search(text):
        return text
    text = _FENCE.sub("", _REPEATED.sub("", text.translate(_TYPOGRAPHY)))
    if around := _AROUND.match(text):
        text = around[1] + around[3]
    # A forum shows `__init__` in bold, and that is how it is copied back.
    text = _AT_AN_END.sub("", _BOLD.sub(r"\1", _DUNDER.sub(r"__\1__", text)))
    text = _ENTITY.sub(lambda found: html.unescape(found[0]), _LINK.sub(r"\1", text))
    if "\\" in text and ":\\" not in text:  # in a Windows path a backslash is a backslash
        text = re.sub(r"\\([#*<>\[\]~_])", r"\1", text)
    return text


def without_pager(texts: list[str]) -> list[str]:
    """gdb asks when the screen is full, also in the middle of a word."""
    kept: list[str] = []
    cut = False
    for text in texts:
        if "Type " in text and _PAGER.search(text):
            before, *_, after = _PAGER.split(text)
            if before.strip(" >"):
                kept.append(before)
            cut, text = bool(kept), after
        if cut and not text.strip(" >"):
            continue
        if cut and _goes_on(text):
            kept[-1] = lines.bounded(kept[-1] + text)
        else:
            kept.append(text)
        cut = False
    return kept


def _goes_on(text: str) -> bool:
    return not (lines.begins(text) or text.startswith(("  ", "from ", "at ", "Quit")))
