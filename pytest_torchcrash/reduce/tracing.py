"""One instrumented run shows which statements ran, and which names always had one value."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import ExpressionContext, ExpressionContextProvider

from pytest_torchcrash import debug, injected
from pytest_torchcrash.reduce.draft import Draft, Rewriter, code, line
from pytest_torchcrash.reduce.names import Names

_TRACER = Path(injected.FOLDER, "line_tracer.py")
_NAME = "__torchcrash__"
_NO_PLACE_FOR_A_CALL = cst.Annotation | cst.Decorator | cst.MatchPattern | cst.Global | cst.Nonlocal


class Trace(NamedTuple):
    """By label. Each of `constants` is a literal, spelled as the script spells it."""

    never_ran: frozenset[int] = frozenset()
    constants: dict[int, str] = {}  # noqa: RUF012


def instrumented(draft: Draft, notes: Path) -> str:
    """The script, made to write to the file `notes` as it runs."""
    notes.touch()
    module = _Instrumenter(draft).result().module
    futures = _futures(draft)
    head, rest = (cst.Module(part).code for part in (module.body[:futures], module.body[futures:]))
    start = f"{_NAME} = __TorchcrashTracer__({str(notes)!a})\n"
    return head + _TRACER.read_text("utf-8") + start + rest


def read(draft: Draft, notes: Path, configured: Iterable[str] = ()) -> Trace:
    seen: dict[int, set[str]] = defaultdict(set)
    for entry in notes.read_text("ascii", "replace").splitlines():
        label, _, text = entry.partition(" ")
        if label.isdecimal():
            seen[int(label)].add(text)
    # Only what the script or its settings spell out. The rest may be a secret, a pid or a path.
    spelled = {"None": "None", "True": "True", "False": "False"}
    for node in draft.nodes:
        if isinstance(node, cst.Integer | cst.Float | cst.SimpleString) and "\n" not in code(node):
            with debug.ignoring(SyntaxError, ValueError):
                spelled.setdefault(ascii(ast.literal_eval(node.value)), node.value)
    spelled = {each: each for each in configured} | spelled
    fixed = {label: texts.pop() for label, texts in seen.items() if len(texts) == 1}
    return Trace(
        frozenset(map(draft.label, _marked(draft))) - seen.keys(),
        {label: spelled[text] for label, text in fixed.items() if text in spelled},
    )


def _futures(draft: Draft) -> int:
    """How many statements must stay at the very top."""
    body = draft.module.body
    numbers = (n for n, each in enumerate(body, 1) if code(each).startswith("from __future__ "))
    return max(numbers, default=0)


def _marked(draft: Draft) -> list[cst.CSTNode]:
    """The statements before which another can stand, which leaves out `elif`."""
    top = draft.module.body[: _futures(draft)]
    return [
        each
        for each in draft.statements
        if each not in top and isinstance(draft.parents[each], cst.Module | cst.IndentedBlock)
    ]


def _readings(draft: Draft) -> set[cst.CSTNode]:
    """Where the script reads a variable of its own, or a part of one, such as `args.steps`."""
    contexts = draft.metadata.resolve(ExpressionContextProvider)
    found: set[cst.CSTNode] = set()
    for node, variable in Names(draft).used.items():
        if variable.is_imported or draft.enclosing(node, _NO_PLACE_FOR_A_CALL):
            continue
        parent = draft.parents[node]
        while isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is node:
            node, parent = parent, draft.parents[parent]
        call = draft.parents.get(parent)
        if isinstance(call, cst.Call) and code(call.func) == "len":
            found.add(call)
        is_called = isinstance(parent, cst.Call) and parent.func is node
        is_shown = isinstance(parent, cst.FormattedStringExpression) and parent.equal
        if contexts.get(node) is ExpressionContext.LOAD and not is_called and not is_shown:
            found.add(node)
    return found


def _call(method: str, label: int, *values: Any) -> cst.Call:
    arguments = [cst.Arg(each) for each in (cst.Integer(str(label)), *values)]
    return cst.Call(cst.Attribute(cst.Name(_NAME), cst.Name(method)), arguments)


class _Instrumenter(Rewriter):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._marked = set(_marked(draft))
        self._readings = _readings(draft)

    def rewrite(self, original: cst.CSTNode, updated: Any) -> Any:
        if original in self._readings:
            return _call("saw", self.draft.label(original), updated)
        if original in self._marked:
            mark = line(cst.Expr(_call("ran", self.draft.label(original))))
            return cst.FlattenSentinel([mark, updated])
        return updated
