"""Where each version of CPython keeps the fields that we read."""

import functools
from pathlib import Path

import msgspec

from pytest_torchcrash import knowledge

PUBLISHED_SIZE = 1024  # bytes of _Py_DebugOffsets that have all the fields we read

_PUBLISHED = "published_"  # before a field's name: where _Py_DebugOffsets has its offset
_COOKIE = b"xdebugpy"


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Offsets in bytes. scripts/python_layouts.py names each field as the headers do.

    Those with a default exist only in some versions.
    """

    minor: int
    free_threaded: bool
    runtime_interpreters: int
    interpreter_next: int
    interpreter_threads: int
    gc: int
    interpreter_sys: int
    gc_collecting: int
    gil_holder: int
    gil_locked: int
    thread_next: int
    thread_pthread: int
    thread_exc_info: int
    thread_frame: int
    frame_previous: int
    frame_locals: int
    frame_code: int
    frame_instruction: int
    code_variables: int
    frame_globals: int
    generator_frame: int
    code_names: int
    code_constants: int
    code_stack_size: int
    function_code: int
    function_globals: int
    function_defaults: int
    exception_context: int
    exception_cause: int
    type_base: int
    type_dict: int
    code_file: int
    code_name: int
    code_first_line: int
    code_lines: int
    exc_info_value: int
    exc_info_previous: int
    exception_args: int
    exception_traceback: int
    traceback_next: int
    traceback_frame: int
    traceback_instruction: int
    object_type: int
    object_size: int
    type_name: int
    type_flags: int
    type_size: int
    type_dict_offset: int
    type_cached_keys: int
    dict_keys: int
    dict_values: int
    keys_size: int
    keys_count: int
    keys_indices: int
    function_closure: int
    tuple_items: int
    bytes_data: int
    cell_value: int
    str_length: int
    str_state: int
    str_ascii_data: int
    str_compact_data: int
    str_kind_bit: int
    interpreter_modules: int | None = None
    keys_kind: int = 0
    values_items: int = 0
    cframe_frame: int | None = None
    frame_owner: int = 0
    frame_object_frame: int | None = None
    frame_copy_index: int = 0
    code_instructions: int = 0
    code_first_traceable: int = 0
    code_cells: int | None = None
    code_free: int | None = None
    code_handlers: int = 0
    frame_block_count: int = 0
    frame_block_levels: int = 0
    code_copies: int | None = None


@functools.cache
def _known() -> dict[str, dict[str, int]]:
    return knowledge.load(Path(__file__).with_name("layouts.toml"), dict[str, dict[str, int]])


@functools.lru_cache(maxsize=16)
def of(minor: int, free_threaded: bool, published: bytes = b"") -> Layout:
    """Offsets move between the releases of a version, so those that it has `published` count.

    Raises ValueError for a version that we do not know.
    """
    name = f"3.{minor}t" if free_threaded else f"3.{minor}"
    known = _known()
    if name not in known:
        raise ValueError(f"this release cannot read those of Python {name}")
    offsets = {key: at for key, at in known[name].items() if not key.startswith(_PUBLISHED)}
    for key, at in known[name].items():
        if key.startswith(_PUBLISHED) and published.startswith(_COOKIE):
            offsets[key.removeprefix(_PUBLISHED)] = int.from_bytes(published[at : at + 8], "little")
    return Layout(minor=minor, free_threaded=free_threaded, **offsets)
