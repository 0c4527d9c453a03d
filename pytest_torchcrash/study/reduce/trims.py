"""Edits within a line. Each costs runs, so only those are offered that may free a definition."""

from collections.abc import Iterator
from typing import Any

import libcst as cst

from pytest_torchcrash.study.reduce import calls
from pytest_torchcrash.study.reduce.cuts import HARMLESS
from pytest_torchcrash.study.reduce.draft import code, small, walk
from pytest_torchcrash.study.reduce.edits import Change, Edit, Stage, fitted, remove
from pytest_torchcrash.study.reduce.scene import Scene


def find(scene: Scene) -> Iterator[Edit]:
    for node in scene.draft.nodes:
        if isinstance(node, cst.Import | cst.ImportFrom):
            yield from _aliases(scene, node)
        elif isinstance(node, cst.FunctionDef):
            yield from _annotations(node)
            yield from _parameters(scene, node)
        elif isinstance(node, cst.ClassDef):
            yield from (_trim("drop", base, 0.4, remove) for base in node.bases)
        elif isinstance(node, cst.Assign | cst.AnnAssign):
            yield from _targets(scene, node)
        elif isinstance(node, cst.BaseExpression) and not scene.is_delicate(node):
            yield from _parts(scene, node)


def _trim(kind: str, node: cst.CSTNode, doubt: float, change: Change) -> Edit:
    return Edit(kind, node, Stage.TRIM, doubt, {node: change}, local=True)


def _aliases(scene: Scene, node: cst.Import | cst.ImportFrom) -> Iterator[Edit]:
    aliases = [] if isinstance(node.names, cst.ImportStar) else node.names
    used = {each.name for each in scene.names.variables if node in each.bindings and each.uses}
    for alias in aliases if used else ():  # else the whole line can go
        if (alias.evaluated_alias or alias.evaluated_name) not in used:
            yield Edit("drop", alias, Stage.CUT, 0.01, {alias: remove}, local=True)


def _annotations(function: cst.FunctionDef) -> Iterator[Edit]:
    own = function.params
    parameters = (*own.posonly_params, *own.params, *own.kwonly_params)
    for annotation in (function.returns, *(each.annotation for each in parameters)):
        if annotation:
            yield Edit("drop", annotation, Stage.CUT, HARMLESS, {annotation: remove}, local=True)


def _parameters(scene: Scene, function: cst.FunctionDef) -> Iterator[Edit]:
    """A parameter that is not used goes together with what each call passes for it."""
    owner = scene.draft.enclosing(function, cst.ClassDef | cst.FunctionDef)
    is_method = isinstance(owner, cst.ClassDef)
    named = scene.names.bound.get(owner if function.name.value == "__init__" else function)
    parameters = function.params.params[is_method:]
    bindings = []
    for use in named.uses if named else ():
        call = scene.draft.parents[use]
        if not isinstance(call, cst.Call) or call.func is not use:
            return  # it is handed to code that we cannot see
        if (passed := calls.bind(parameters, function, call)) is None:
            return
        bindings.append(passed)
    for parameter in filter(scene.names.is_unused, parameters if bindings else ()):
        gone = (parameter, *(passed[parameter] for passed in bindings))
        changes = {node: remove for node in gone if node}
        yield Edit("drop", parameter, Stage.CUT, 0.02, changes, local=True)


def _targets(scene: Scene, node: cst.Assign | cst.AnnAssign) -> Iterator[Edit]:
    if isinstance(node, cst.AnnAssign):
        if node.value and not scene.draft.enclosing(node, cst.ClassDef):  # a dataclass needs it
            yield _trim("plain", node, 0.01, _without_annotation)
        return
    names = [part for each in node.targets for part in walk(each) if isinstance(part, cst.Name)]
    if isinstance(node.value, cst.Call) and all(map(scene.names.is_unused, names)):
        yield _trim("unbind", node, 0.15, lambda node, edited: cst.Expr(node.value))


def _without_annotation(node: cst.AnnAssign, edited: Any) -> cst.Assign:
    assert node.value
    return cst.Assign([cst.AssignTarget(node.target)], node.value)


def _parts(scene: Scene, node: cst.BaseExpression) -> Iterator[Edit]:
    """An expression gives way to one of its parts, loses an argument, or becomes None."""
    draft = scene.draft
    parent = draft.parents[node]
    if draft.enclosing(node, cst.FormattedString | cst.Decorator | cst.MatchPattern):
        return
    for index, part in enumerate(_operands(node)):
        is_last_step = isinstance(node, cst.Call) and not node.args  # as in `x.float()`
        is_pointless = isinstance(parent, cst.Expr) and "(" not in code(part)
        if (scene.reads(node) - scene.reads(part) or is_last_step) and not is_pointless:
            change = lambda _, edited, part=part: fitted(edited(part), parent)  # noqa: E731
            yield _trim(f"hoist {index}", node, 0.55, change)
    if isinstance(node, cst.Call):
        layers = [each for each in node.args if isinstance(each.value, cst.Call)]
        if len(layers) == len(node.args) > 1:  # as in Sequential and Compose
            yield from (_trim("drop", each, 0.4, remove) for each in layers if not each.keyword)
    is_passed = isinstance(parent, cst.Arg) and not parent.keyword and not parent.star
    is_item = isinstance(parent, cst.Element) and isinstance(draft.parents[parent], cst.Tuple)
    is_returned = small(scene.names.statement(node)) is parent and isinstance(parent, cst.Return)
    if (is_item or is_returned or (is_passed and _calls_own(scene, parent))) and scene.reads(node):
        yield _trim("blank", node, 0.6, lambda node, edited: cst.Integer("0"))


def _calls_own(scene: Scene, argument: cst.CSTNode) -> bool:
    """Whether the script defines what is called. A library would only reject a blank."""
    variable = scene.names.used.get(getattr(scene.draft.parents[argument], "func", argument))
    return bool(variable and isinstance(variable.bindings[0], cst.FunctionDef | cst.ClassDef))


def _operands(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(node, cst.BinaryOperation | cst.BooleanOperation):
        builds_text = any(isinstance(each, cst.BaseString) for each in walk(node))
        return [] if builds_text else [node.left, node.right]  # text may be a path
    if isinstance(node, cst.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, cst.Call):
        first = [each.value for each in node.args[:1] if not each.keyword and not each.star]
        is_method = isinstance(node.func, cst.Attribute) and not first
        receiver = [node.func.value] if is_method and isinstance(node.func, cst.Attribute) else []
        return [each for each in first + receiver if not isinstance(each, cst.BaseNumber)]
    return []
