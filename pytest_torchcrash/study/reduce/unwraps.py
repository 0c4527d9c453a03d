"""Unwrapping blocks, and inlining what is used once."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import libcst as cst
from libcst import matchers as m

from pytest_torchcrash.study.reduce import calls
from pytest_torchcrash.study.reduce.draft import Statement, code, line, small
from pytest_torchcrash.study.reduce.edits import Edit, Edited, Stage, fitted, remove
from pytest_torchcrash.study.reduce.layout import WIDTH
from pytest_torchcrash.study.reduce.names import Variable
from pytest_torchcrash.study.reduce.scene import Scene

_REPEATS = cst.For | cst.While | cst.FunctionDef | cst.Lambda | cst.BaseComp
_COUNTS_FROM_ZERO = m.For(target=m.Name(), iter=m.Call(m.Name("range"), [m.Arg()]))
_IMPORTS_ITSELF = re.compile(r"spawn|forkserver")


def find(scene: Scene) -> Iterator[Edit]:
    for statement in scene.draft.statements:
        if isinstance(scene.draft.parents[statement], cst.Module | cst.IndentedBlock):
            yield from _unwrapped(scene, statement)
    for variable in scene.names.variables:
        if len(variable.bindings) == len(variable.uses) == 1:
            is_function = isinstance(variable.bindings[0], cst.FunctionDef)
            inline = _function if is_function else _import if variable.is_imported else _value
            if edit := inline(scene, variable):
                yield edit


def _unwrapped(scene: Scene, block: Statement) -> Iterator[Edit]:
    def edit(doubt: float, part: str = "body", first: Sequence[Statement] = ()) -> Edit:
        def change(node: Any, edited: Edited) -> Any:
            kept = getattr(node, part)
            kept = kept.body if isinstance(kept, cst.Else) else kept
            body = [kept] if isinstance(kept, cst.If) else kept.body if kept else []
            return cst.FlattenSentinel([*first, *body])

        return Edit(f"unwrap {part}", block, Stage.RESHAPE, doubt, {block: change})

    is_running = scene.draft.label(block) in scene.stack
    if isinstance(block, cst.If):
        is_guard = "__name__" in code(block.test)
        if block.body.body:
            yield edit(0.7 if is_guard and _IMPORTS_ITSELF.search(scene.draft.text) else 0.1)
        if block.orelse:
            yield edit(0.5 if block.body.body else 0.1, "orelse")
    elif isinstance(block, cst.Try):
        yield edit(0.1)
    elif isinstance(block, cst.Match):
        for index in range(len(block.cases)):
            changes: dict[cst.CSTNode, Any] = {block: partial(_one_case, index)}
            yield Edit(f"unwrap {index}", block, Stage.RESHAPE, 0.4, changes)
    elif isinstance(block, cst.While):
        yield edit(0.6)
    elif isinstance(block, cst.With):
        if all(scene.is_unread(item.asname.name) for item in block.items if item.asname):
            yield edit(0.2)
    elif isinstance(block, cst.For) and not is_running:
        if scene.is_unread(block.target):
            yield edit(0.3)
        elif m.matches(block, _COUNTS_FROM_ZERO):
            zero = cst.Assign([cst.AssignTarget(block.target.deep_clone())], cst.Integer("0"))
            yield edit(0.5, first=[line(zero)])


def _one_case(index: int, match: Any, edited: Edited) -> Any:
    return cst.FlattenSentinel(match.cases[index].body.body)


def _value(scene: Scene, variable: Variable) -> Edit | None:
    """`x = VALUE`, moved to the one place that reads `x`."""
    draft, (binding,), (use,) = scene.draft, variable.bindings, variable.uses
    origin, user = scene.names.statement(binding), scene.names.statement(use)
    assignment = small(origin)
    if not isinstance(assignment, cst.Assign) or origin is user:
        return None
    if [each.target for each in assignment.targets] != [binding]:
        return None
    parent, value = draft.parents[use], assignment.value
    if isinstance(parent, cst.Del) or draft.enclosing(use, cst.FormattedString | cst.Del):
        return None
    first_line = code(user).strip().partition("\n")[0]
    depth = sum(isinstance(each, cst.IndentedBlock) for each in draft.ancestors(user))
    if 4 * depth + len(first_line) + len(code(value)) - len(code(use)) > WIDTH:
        return None
    # Within a loop or a function, the value would be made anew each time, and later.
    around = [each for each in draft.ancestors(use) if getattr(each, "iter", None) is not use]
    moves = {each for each in around if isinstance(each, _REPEATS)} - set(draft.ancestors(origin))
    doubt = 0.4 if moves and "(" in code(value) else 0.08
    changes = {origin: remove, use: lambda node, edited: fitted(edited(value), parent)}
    return Edit("inline", origin, Stage.RESHAPE, doubt, changes)


def _import(scene: Scene, variable: Variable) -> Edit | None:
    """`torch.nn.Linear` for `nn.Linear`, where `torch` is imported anyway."""
    (binding,), (use,) = variable.bindings, variable.uses
    assert isinstance(binding, cst.Import | cst.ImportFrom)
    if isinstance(binding.names, cst.ImportStar) or len(binding.names) > 1:
        return None
    full = binding.names[0].evaluated_name
    if isinstance(binding, cst.ImportFrom) and binding.module:
        full = f"{code(binding.module)}.{full}"
    package = full.partition(".")[0]
    is_there = any(each.name == package and each.uses for each in scene.names.variables)
    if not is_there or full == variable.name or not isinstance(use, cst.Name):
        return None
    origin = scene.names.statement(binding)
    changes: dict[cst.CSTNode, Any] = {origin: remove, use: lambda *_: cst.parse_expression(full)}
    return Edit("inline", origin, Stage.RESHAPE, 0.05, changes)


def _function(scene: Scene, variable: Variable) -> Edit | None:
    """A function's body, in place of the one statement that calls it."""
    draft, (function,), (use,) = scene.draft, variable.bindings, variable.uses
    call, user = draft.parents[use], scene.names.statement(use)
    assert isinstance(function, cst.FunctionDef)
    if not isinstance(call, cst.Call) or call.func is not use or not isinstance(use, cst.Name):
        return None
    if function.decorators or function.asynchronous or function in draft.ancestors(use):
        return None
    body, passed = function.body.body, calls.bind(function.params.params, function, call)
    last = small(body[-1]) if body else None
    exits = m.findall(function, m.Return() | m.Yield() | m.Global() | m.Nonlocal())
    if passed is None or any(each is not last for each in exits):
        return None
    returned = last.value if isinstance(last, cst.Return) else None
    is_alone = isinstance(draft.parents[call], cst.Expr)
    if not is_alone and (returned is None or draft.enclosing(call, cst.FormattedString)):
        return None
    if not isinstance(draft.parents[user], cst.Module | cst.IndentedBlock):
        return None
    values = {
        parameter.name.value: argument.value if argument else parameter.default
        for parameter, argument in passed.items()
    }

    def expand(node: Any, edited: Edited) -> Any:
        given = [
            line(cst.Assign([cst.AssignTarget(cst.Name(name))], edited(value)))
            for name, value in values.items()
            if value and code(value) != name
        ]
        inner = edited(function.body).body
        if inner and isinstance(small(inner[-1]), cst.Return):
            inner = inner[:-1]
        repeats_itself = isinstance(small(node), cst.Assign) and _assigns_to_itself(small(node))
        is_spent = repeats_itself or (is_alone and returned is None)
        return cst.FlattenSentinel([*given, *inner, *([] if is_spent else [node])])

    changes: dict[cst.CSTNode, Any] = {function: remove, user: expand}
    if returned:
        changes[call] = lambda node, edited: fitted(edited(returned), draft.parents[call])
    return Edit("inline", function, Stage.RESHAPE, 0.15, changes)


def _assigns_to_itself(assignment: Any) -> bool:
    return [code(each.target) for each in assignment.targets] == [code(assignment.value)]
