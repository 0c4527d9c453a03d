"""What the code around a line says about a frame that is at that line."""

import ast
import functools
import itertools
import re
import warnings
from collections.abc import Iterator

from pytest_torchcrash import debug
from pytest_torchcrash.record.model import Record, SourceExcerpt
from pytest_torchcrash.record.stack import PythonFrame

LINES_BEFORE, LINES_AFTER = 4, 2  # what a record keeps around a line, and a report shows

_Block = ast.If | ast.While | ast.For | ast.Try | ast.ExceptHandler | ast.FunctionDef
_EXITS = re.compile(r"(sys\.|os\._)?exit|SystemExit")


def ends_exception(text: str, frame: PythonFrame) -> bool:
    """Whether the line is in an `except` clause that neither raises nor exits."""
    handlers = [each for each in _around(text, frame) if isinstance(each, ast.ExceptHandler)]
    return bool(handlers) and not _has_way_out(handlers[-1], ast.Raise)


def is_retrying(text: str, frame: PythonFrame) -> bool:
    """Whether the line is in a `try` within a `while`, and an `except` of it stays in the loop."""
    inside = itertools.dropwhile(lambda each: not isinstance(each, ast.While), _around(text, frame))
    return any(
        not has_way_out(handler)
        for each in inside
        if isinstance(each, ast.Try)
        for handler in each.handlers
    )


def has_way_out(block: ast.AST) -> bool:
    """Whether it can leave the loop that it is in."""
    return _has_way_out(block, ast.Raise, ast.Return, ast.Break)


def _has_way_out(block: ast.AST, *statements: type[ast.stmt]) -> bool:
    return any(
        isinstance(each, statements)
        or (isinstance(each, ast.Call) and _EXITS.fullmatch(ast.unparse(each.func)))
        for each in ast.walk(block)
    )


def defines(text: str, function: str, line: int | None) -> bool:
    """Whether a function of that name spans the line."""
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            is_around = node.lineno <= (line or 0) <= (node.end_lineno or 0)
            if is_around and getattr(node, "name", "<lambda>") == function:
                return True
    return False


def script_of(frame: PythonFrame, record: Record) -> str | None:
    """The text of the frame's file, if that is the script which the record has."""
    if record.script is None:
        return None
    spellings = (record.script.path, f"{record.directory}/{record.script.path}")
    is_same = any(each in (frame.file, f"{record.directory}/{frame.file}") for each in spellings)
    return record.script.text if is_same else None


def lines_around(frame: PythonFrame, record: Record) -> dict[int, str]:
    """Those that the record has, by number."""
    script, line = script_of(frame, record), frame.line or 0
    known = [SourceExcerpt(frame.file, 1, script.rstrip())] if script else record.excerpts
    return {
        number: text
        for each in known
        if each.path == frame.file and each.start <= line <= each.start + each.text.count("\n")
        for number, text in enumerate(each.text.split("\n"), each.start)
        if line - LINES_BEFORE <= number <= line + LINES_AFTER
    }


def _around(text: str, frame: PythonFrame) -> Iterator[ast.AST]:
    """The statements and clauses that span the line, the outermost first."""
    for node in _blocks(text):
        if node.lineno <= (frame.line or 0) <= (node.end_lineno or 0):
            yield node


@functools.lru_cache(maxsize=8)
def _blocks(text: str) -> list[_Block]:
    return [each for each in ast.walk(parse(text)) if isinstance(each, _Block)]


@functools.lru_cache(maxsize=32)
def parse(text: str) -> ast.Module:
    """Empty if it is no Python that we can read."""
    with (
        debug.ignoring(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return ast.Module([], [])
