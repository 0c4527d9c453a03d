"""For an uncontained run of `reduce`: Python reads an altered module in place of the user's."""

from __future__ import annotations

import functools
import importlib.machinery
import io
import json
import os

from . import wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "TORCHCRASH_ALTERED"


def start() -> None:
    wrapping.around(importlib.machinery.SourceFileLoader, "get_code", _get_code)
    wrapping.around(io, "open_code", _open_code)  # for runpy


def _altered(path: str) -> str | None:
    """The variable is read each time, since a fork of a server gets its own."""
    return _parsed(os.environ.get(VARIABLE, "{}")).get(os.path.abspath(path))


@functools.lru_cache(maxsize=1)
def _parsed(text: str) -> dict[str, str]:
    return dict(json.loads(text))


def _get_code(original: Any, loader: Any, name: Any) -> Any:
    altered = _altered(loader.path)
    if altered is None:
        return original(loader, name)
    with open(altered, "rb") as file:
        return loader.source_to_code(file.read(), loader.path)


def _open_code(original: Any, path: str) -> Any:
    return original(_altered(path) or path)
