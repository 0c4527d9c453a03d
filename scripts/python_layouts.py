"""Print the offsets in CPython's structures, as compiled from each interpreter's own headers.

Usage: python scripts/python_layouts.py PYTHON...

The output is the content of capture/stacks/python/layouts.toml, if each supported Python is named.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

HEADING = """\
# Offsets in CPython's structures on 64-bit Linux, from scripts/python_layouts.py. Do not edit.
# A version with a "t" is the free-threaded build.
"""
PROGRAM = r"""
#define Py_BUILD_CORE 1
#include <stddef.h>
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_pystate.h>
#define MINOR PY_MINOR_VERSION
#if MINOR >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if MINOR >= 11
#include <internal/pycore_frame.h>
#endif
#if MINOR >= 11
#include <internal/pycore_dict.h>
#endif
#if MINOR >= 14
#include <internal/pycore_interpframe.h>
#include <internal/pycore_genobject.h>
#endif
#ifdef Py_GIL_DISABLED
#define SUFFIX "t"
#else
#define SUFFIX ""
#endif
#define VALUE(name, value) printf(#name " = %zu\n", (size_t)(value))
#define FIELD(name, type, member) VALUE(name, offsetof(type, member))
#define PUBLISHED(name, member) FIELD(published_##name, _Py_DebugOffsets, member)

int main(void) {
    printf("[\"3.%d" SUFFIX "\"]\n", MINOR);
    FIELD(runtime_interpreters, _PyRuntimeState, interpreters.head);
    FIELD(interpreter_next, PyInterpreterState, next);
#if MINOR >= 11
    FIELD(interpreter_threads, PyInterpreterState, threads.head);
#else
    FIELD(interpreter_threads, PyInterpreterState, tstate_head);
#endif
#if MINOR >= 9
    FIELD(gc, PyInterpreterState, gc);
#else
    FIELD(gc, _PyRuntimeState, gc);
#endif
    FIELD(interpreter_sys, PyInterpreterState, sysdict);
    FIELD(gc_collecting, struct _gc_runtime_state, collecting);
#if MINOR >= 12
    FIELD(gil_holder, PyInterpreterState, _gil.last_holder);
    FIELD(gil_locked, PyInterpreterState, _gil.locked);
#else
    FIELD(gil_holder, _PyRuntimeState, ceval.gil.last_holder);
    FIELD(gil_locked, _PyRuntimeState, ceval.gil.locked);
#endif
#if MINOR >= 13
    PUBLISHED(runtime_interpreters, runtime_state.interpreters_head);
    PUBLISHED(interpreter_next, interpreter_state.next);
    PUBLISHED(interpreter_threads, interpreter_state.threads_head);
    PUBLISHED(interpreter_modules, interpreter_state.imports_modules);
    PUBLISHED(gc, interpreter_state.gc);
    PUBLISHED(gc_collecting, gc.collecting);
    PUBLISHED(gil_holder, interpreter_state.gil_runtime_state_holder);
    PUBLISHED(gil_locked, interpreter_state.gil_runtime_state_locked);
    PUBLISHED(thread_next, thread_state.next);
    PUBLISHED(thread_pthread, thread_state.thread_id);
    PUBLISHED(thread_frame, thread_state.current_frame);
    PUBLISHED(frame_previous, interpreter_frame.previous);
    PUBLISHED(frame_code, interpreter_frame.executable);
    PUBLISHED(frame_instruction, interpreter_frame.instr_ptr);
    PUBLISHED(frame_locals, interpreter_frame.localsplus);
    PUBLISHED(frame_owner, interpreter_frame.owner);
    PUBLISHED(code_file, code_object.filename);
    PUBLISHED(code_name, code_object.name);
    PUBLISHED(code_lines, code_object.linetable);
    PUBLISHED(code_first_line, code_object.firstlineno);
    PUBLISHED(code_variables, code_object.localsplusnames);
    PUBLISHED(code_instructions, code_object.co_code_adaptive);
#endif

    FIELD(thread_next, PyThreadState, next);
    FIELD(thread_pthread, PyThreadState, thread_id);
    FIELD(thread_exc_info, PyThreadState, exc_info);
#if MINOR >= 13
    FIELD(thread_frame, PyThreadState, current_frame);
#elif MINOR >= 11
    FIELD(thread_frame, PyThreadState, cframe);
    FIELD(cframe_frame, _PyCFrame, current_frame);
#else
    FIELD(thread_frame, PyThreadState, frame);
#endif

#if MINOR >= 11
    FIELD(frame_previous, _PyInterpreterFrame, previous);
    FIELD(frame_locals, _PyInterpreterFrame, localsplus);
    FIELD(frame_owner, _PyInterpreterFrame, owner);
#if MINOR >= 13
    FIELD(frame_code, _PyInterpreterFrame, f_executable);
    FIELD(frame_instruction, _PyInterpreterFrame, instr_ptr);
#else
    FIELD(frame_code, _PyInterpreterFrame, f_code);
    FIELD(frame_instruction, _PyInterpreterFrame, prev_instr);
#endif
    FIELD(frame_object_frame, PyFrameObject, f_frame);
    FIELD(code_instructions, PyCodeObject, co_code_adaptive);
    FIELD(code_first_traceable, PyCodeObject, _co_firsttraceable);
    FIELD(code_variables, PyCodeObject, co_localsplusnames);
#else
    FIELD(frame_previous, PyFrameObject, f_back);
    FIELD(frame_locals, PyFrameObject, f_localsplus);
    FIELD(frame_code, PyFrameObject, f_code);
    FIELD(frame_instruction, PyFrameObject, f_lasti);
    FIELD(code_variables, PyCodeObject, co_varnames);
    FIELD(code_cells, PyCodeObject, co_cellvars);
#endif
#if MINOR >= 14 && defined(Py_GIL_DISABLED)
    FIELD(frame_copy_index, _PyInterpreterFrame, tlbc_index);
    FIELD(code_copies, PyCodeObject, co_tlbc);
#endif
#if MINOR >= 11
    FIELD(frame_globals, _PyInterpreterFrame, f_globals);
    FIELD(code_handlers, PyCodeObject, co_exceptiontable);
    FIELD(generator_frame, PyGenObject, gi_iframe);
#else
    FIELD(frame_globals, PyFrameObject, f_globals);
    FIELD(frame_block_count, PyFrameObject, f_iblock);
    FIELD(frame_block_levels, PyFrameObject, f_blockstack[0].b_level);
    FIELD(code_free, PyCodeObject, co_freevars);
    FIELD(generator_frame, PyGenObject, gi_frame);
#endif
    FIELD(code_names, PyCodeObject, co_names);
    FIELD(code_constants, PyCodeObject, co_consts);
    FIELD(code_stack_size, PyCodeObject, co_stacksize);
    FIELD(function_code, PyFunctionObject, func_code);
    FIELD(function_globals, PyFunctionObject, func_globals);
    FIELD(function_defaults, PyFunctionObject, func_defaults);
    FIELD(exception_context, PyBaseExceptionObject, context);
    FIELD(exception_cause, PyBaseExceptionObject, cause);
    FIELD(type_base, PyTypeObject, tp_base);
    FIELD(type_dict, PyTypeObject, tp_dict);
    FIELD(code_file, PyCodeObject, co_filename);
    FIELD(code_name, PyCodeObject, co_name);
    FIELD(code_first_line, PyCodeObject, co_firstlineno);
#if MINOR >= 10
    FIELD(code_lines, PyCodeObject, co_linetable);
#else
    FIELD(code_lines, PyCodeObject, co_lnotab);
#endif

    FIELD(exc_info_value, _PyErr_StackItem, exc_value);
    FIELD(exc_info_previous, _PyErr_StackItem, previous_item);
    FIELD(exception_args, PyBaseExceptionObject, args);
    FIELD(exception_traceback, PyBaseExceptionObject, traceback);
    FIELD(traceback_next, PyTracebackObject, tb_next);
    FIELD(traceback_frame, PyTracebackObject, tb_frame);
    FIELD(traceback_instruction, PyTracebackObject, tb_lasti);

    FIELD(object_type, PyObject, ob_type);
    FIELD(object_size, PyVarObject, ob_size);
    FIELD(type_name, PyTypeObject, tp_name);
    FIELD(type_flags, PyTypeObject, tp_flags);
    FIELD(type_size, PyTypeObject, tp_basicsize);
    FIELD(type_dict_offset, PyTypeObject, tp_dictoffset);
    FIELD(type_cached_keys, PyHeapTypeObject, ht_cached_keys);
    FIELD(dict_keys, PyDictObject, ma_keys);
    FIELD(dict_values, PyDictObject, ma_values);
#if MINOR >= 11
    FIELD(keys_size, PyDictKeysObject, dk_log2_index_bytes);
    FIELD(keys_kind, PyDictKeysObject, dk_kind);
    FIELD(keys_count, PyDictKeysObject, dk_nentries);
    FIELD(keys_indices, PyDictKeysObject, dk_indices);
    FIELD(values_items, PyDictValues, values);
#else /* Objects/dict-common.h is not installed */
    VALUE(keys_size, 8);
    VALUE(keys_count, 32);
    VALUE(keys_indices, 40);
#endif
    FIELD(function_closure, PyFunctionObject, func_closure);
    FIELD(tuple_items, PyTupleObject, ob_item);
    FIELD(bytes_data, PyBytesObject, ob_sval);
    FIELD(cell_value, PyCellObject, ob_ref);
    FIELD(str_length, PyASCIIObject, length);
    FIELD(str_state, PyASCIIObject, state);
    VALUE(str_ascii_data, sizeof(PyASCIIObject));
    VALUE(str_compact_data, sizeof(PyCompactUnicodeObject));
    PyASCIIObject text = {0};
    text.state.kind = 1;
    VALUE(str_kind_bit, __builtin_ctz(*(unsigned *)&text.state));
}
"""


def layouts(python: str) -> list[str]:
    """The interpreter's own, and from 3.13 on that of the free-threaded build of its version."""
    ask = "import sys, sysconfig; print(sys.version_info.minor, sysconfig.get_path('include'))"
    minor, headers = subprocess.check_output([python, "-c", ask], text=True).strip().split(" ", 1)
    flags = ["-w", f"-I{headers}", f"-I{headers}/internal"]
    found = [_compiled(flags)]
    if int(minor) >= 13:
        found.append(_compiled([*flags, "-DPy_GIL_DISABLED=1"]))
    return found


def _compiled(flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "layout")
        subprocess.run(
            ["cc", *flags, "-xc", "-", "-o", program], input=PROGRAM.encode(), check=True
        )
        return subprocess.check_output([program], text=True)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    print(
        HEADING, *(table for python in sys.argv[1:] for table in layouts(python)), sep="\n", end=""
    )
