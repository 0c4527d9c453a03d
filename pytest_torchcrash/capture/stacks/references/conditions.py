"""Which variables decide that a line runs, or that the loop around it ends.

This takes the structure of the code, and none of its words. What the variables hold is read from
memory.
"""

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_torchcrash.knowledge import source

_STEPS_BACK = 2  # as in `status = child.wait()`, `failed = status != 0`, `if failed:`
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_LOOPS = (ast.While, ast.For, ast.AsyncFor)


class Inputs(NamedTuple):
    """`paths` are variables with their attributes. They were computed on these `lines`.

    With `has_calls`, they may depend on anything.
    """

    paths: frozenset[tuple[str, ...]] = frozenset()
    lines: frozenset[int] = frozenset()
    has_calls: bool = False


def of_loop(text: str, line: int) -> Inputs | None:
    """What ends the innermost loop around a line. None if there is no loop."""
    loops = [each for each in _in_scope(text, line) if isinstance(each, _LOOPS)]
    if not loops:
        return None
    return _traced_back(list(_exits(loops[-1])), loops[-1], _last_line(loops[-1]))


def of_branch(text: str, line: int) -> Inputs:
    """The conditions of the `if` statements that a line is in."""
    scope, *around = _in_scope(text, line)
    tests: list[ast.AST] = [each.test for each in around if isinstance(each, ast.If)]
    return _traced_back(tests, scope, line)


def of_loop_before(text: str, line: int) -> Inputs:
    """What ended the loop that stands just before the line's statement."""
    around = _in_scope(text, line)
    before = _statement_before(around)
    if not isinstance(before, _LOOPS):
        return Inputs()
    return _traced_back(list(_exits(before)), before, line)


def of_statement(text: str, line: int) -> Inputs:
    """What a statement itself uses."""
    around = _in_scope(text, line)
    return _traced_back(_own_expressions(around[-1]), around[0], line, steps=1)


def of_raise(text: str, line: int) -> Inputs:
    """Whatever led to a `raise` or an `assert`. Nothing for another statement."""
    around = _in_scope(text, line)
    scope, statement = around[0], around[-1]
    if not isinstance(statement, ast.Raise | ast.Assert):
        return Inputs()
    used: list[ast.AST] = [statement.test] if isinstance(statement, ast.Assert) else []
    for outer, inner in itertools.pairwise(around):
        if isinstance(outer, ast.If):
            used.append(outer.test)
        elif isinstance(outer, ast.Try) and isinstance(inner, ast.ExceptHandler):
            used += outer.body
        elif isinstance(outer, _LOOPS) and inner in outer.orelse:
            used += _exits(outer)
    before = _statement_before(around)
    if isinstance(before, _LOOPS):
        used += _exits(before)
    elif isinstance(before, ast.If) and source.has_way_out(before):
        used.append(before.test)
    return _traced_back(used, scope, line)


def _in_scope(text: str, line: int) -> list[ast.AST]:
    """The line's function or module, and then each statement around the line within that."""
    around: list[ast.AST] = [source.parse(text)]
    while inner := [each for each in _statements(around[-1]) if _spans(each, line)]:
        around.append(inner[-1])
    start = max(at for at, each in enumerate(around) if isinstance(each, _SCOPES))
    return around[start:]


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
        elif isinstance(child, ast.match_case):
            yield from child.body


def _spans(node: ast.AST, line: int) -> bool:
    return _first_line(node) <= line <= _last_line(node)


def _first_line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def _last_line(node: ast.AST) -> int:
    return getattr(node, "end_lineno", None) or 0


def _statement_before(around: Sequence[ast.AST]) -> ast.AST | None:
    if len(around) < 2:
        return None
    for block in (getattr(around[-2], name, ()) for name in ("body", "orelse", "finalbody")):
        if around[-1] in block[1:]:
            before: ast.AST = block[block.index(around[-1]) - 1]
            return before
    return None


def _own_expressions(statement: ast.AST) -> list[ast.AST]:
    """Without those of the statements inside it."""
    if isinstance(statement, _SCOPES):
        return []
    inside = set(_statements(statement))
    return [each for each in ast.iter_child_nodes(statement) if each not in inside]


def _exits(loop: ast.AST) -> Iterator[ast.AST]:
    """Its own test, and each one that leads to a way out."""
    if isinstance(loop, ast.While):
        yield loop.test
    for each in ast.walk(loop):
        if isinstance(each, ast.If) and source.has_way_out(each):
            yield each.test
        elif isinstance(each, ast.Try) and source.has_way_out(each):
            yield from each.body


def _traced_back(
    used: list[ast.AST], within: ast.AST, line: int, steps: int = _STEPS_BACK
) -> Inputs:
    """Add what was assigned to the variables that are used, up to a line."""
    assignments = [each for each in _assignments(within, []) if _first_line(each[0]) <= line]
    for _ in range(steps):
        wanted = {path[:length] for path in _paths(used) for length in range(1, len(path) + 1)}
        for target, values in assignments:
            if not wanted.isdisjoint(_paths([target])):
                used = used + [each for each in values if each not in used]
    lines = (range(_first_line(each), _last_line(each) + 1) for each in used)
    has_calls = any(isinstance(each, ast.Call) for node in used for each in ast.walk(node))
    numbers = frozenset(each for span in lines for each in span)
    return Inputs(frozenset(_paths(used)), numbers, has_calls)


def _assignments(node: ast.AST, tests: list[ast.AST]) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
    """Each target, with its value and the conditions under which it got that."""
    for each in _statements(node):
        if isinstance(each, ast.Assign):
            yield from ((target, [each.value, *tests]) for target in each.targets)
        elif isinstance(each, ast.AugAssign | ast.AnnAssign) and each.value:
            yield each.target, [each.value, *tests]
        elif isinstance(each, ast.For):
            yield each.target, [each.iter]
        elif tests and isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
            method = each.value.func  # it may be `append`
            if isinstance(method, ast.Attribute):
                yield method.value, [*each.value.args, *tests]
        if isinstance(each, ast.If):
            yield from _assignments(each, [*tests, each.test])
        elif not isinstance(each, _SCOPES):
            yield from _assignments(each, tests)


def _paths(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ...]]:
    for node in nodes:
        names = []
        inner = node
        while isinstance(inner, ast.Attribute):
            names.append(inner.attr)
            inner = inner.value
        if isinstance(inner, ast.Name):
            yield (inner.id, *reversed(names))
        else:
            yield from _paths(ast.iter_child_nodes(inner))
