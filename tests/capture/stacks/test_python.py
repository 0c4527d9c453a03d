"""Our reader of Python stacks, held against pystack and against the interpreter's own answer."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.capture.stacks import live
from pytest_torchcrash.capture.stacks import python as reader
from pytest_torchcrash.capture.stacks.memory import Memory
from pytest_torchcrash.capture.stacks.python import PythonProcess, layout, line_tables
from pytest_torchcrash.capture.stacks.python.objects import Objects

from support import ROOT, call, needs_compiler

# scripts/test-pythons names one of each version.
PYTHONS = [sys.executable, *os.environ.get("TORCHCRASH_TEST_PYTHONS", "").split()]

# `park` prints what Python itself says of the thread, and then waits on that same line.
PARK = """
import json, os, sys, threading, traceback
LOCK = threading.Lock(); LOCK.acquire()
def places(frames):
    return [[each.filename, each.lineno, each.name] for each in reversed(frames)]
def answer(frame):
    error = sys.exc_info()[1]
    raised = error and [type(error).__name__, places(traceback.extract_tb(error.__traceback__))]
    told = [threading.get_native_id(), places(traceback.extract_stack(frame)), raised]
    return json.dumps(told).encode() + b"\\n"
def park():
    os.write(1, answer(sys._getframe())) and LOCK.acquire()
"""
EVERY_KIND_OF_FRAME = """
import asyncio, contextlib
class Größe:
    def __init__(self):
        [park() for _ in "x"]
def 生成():
    yield sorted(
        [1],
        key=lambda _: Größe(),
    )
async def awaited():
    list(生成())
def far():
    x = 1
    GAP
    for _ in range(3):
        if x == 3:
            park()
        x += 1
class Closing:
    def __enter__(self): pass
    def __exit__(self, *_): park()
def fails():
    {}["lr"]
def in_finally():
    try:
        fails()
    finally:
        park()
def in_exit():
    with Closing():
        fails()
def in_generator():
    try:
        fails()
    except KeyError:
        next(park() for _ in "x")
def after_except():
    with contextlib.suppress(KeyError):
        fails()
    park()
class Hot:
    def __init__(self, n):
        n == 500 and park()
def specialised():
    for n in range(501):
        Hot(n)
for each in (far, in_finally, in_exit, in_generator, after_except, specialised):
    threading.Thread(target=each).start()
asyncio.run(awaited())
""".replace("GAP", "\n" * 300)


@contextlib.contextmanager
def parked(python, folder, source, threads=1):
    """The pid of a program, and what each of its parked threads said."""
    script = folder / "victim.py"
    script.write_text(PARK + source, "utf-8")
    with subprocess.Popen([python, script], stdout=subprocess.PIPE) as process:
        try:
            said = [json.loads(process.stdout.readline()) for _ in range(threads)]
            yield process.pid, {tid: rest for tid, *rest in said}
        finally:
            process.kill()


def places(stack):
    return [[frame.file, frame.line, frame.function] for frame in stack.frames]


def threads_of(pid):
    with live.image(pid) as image:
        return PythonProcess.find(image).threads()


@pytest.mark.parametrize("python", PYTHONS)
def test_every_stack_and_exception_is_what_python_itself_says(tmp_path, python):
    with parked(python, tmp_path, EVERY_KIND_OF_FRAME, threads=7) as (pid, said):
        found = {
            tid: [places(stack), error and [error.type, places(error.stack)]]
            for tid, (stack, error, *_) in threads_of(pid).items()
        }
    assert found == said
    assert sum(raised is not None for _, raised in found.values()) == 3


@pytest.mark.parametrize("python", PYTHONS)
def test_every_stack_is_what_pystack_reads(tmp_path, python):
    engine = pytest.importorskip("pystack.engine")
    # pystack drops a frame whose name is not Latin-1, and shows a made-up one around __init__.
    with parked(python, tmp_path, EVERY_KIND_OF_FRAME.replace("生成", "made"), threads=7) as (
        pid,
        _,
    ):
        ours = {tid: places(thread.stack) for tid, thread in threads_of(pid).items()}
        theirs = {
            thread.tid: [
                [each.code.filename, each.code.location.lineno, each.code.scope]
                for each in reversed(list(thread.frames))
                if each.code.filename != "__init__"
            ]
            for thread in engine.get_process_threads(pid, stop_process=False)
        }
    assert ours == theirs


@pytest.mark.parametrize("python", PYTHONS)
def test_a_forked_child_has_its_own_id_its_integers_and_its_collector(tmp_path, python):
    source = """if True:
        import gc, signal, ctypes
        class Garbage:
            def __del__(self): park()
        def work(worker_id, i, text):
            cycle = Garbage(); cycle.self = cycle; del cycle
            gc.collect()
            return lambda: i
        def fork():
            if not os.fork():
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # when the parent dies
                work(-(2**40), 0, "x")
            os.wait()
        threading.Thread(target=fork).start()
    """
    with parked(python, tmp_path, source) as (parent, said):
        (child,) = said
        with live.image(child) as image:
            process = PythonProcess.find(image)
            frame = next(each for each in process.stack(child).frames if each.function == "work")
            values = [process.integer(child, frame, [name]) for name in ("worker_id", "i", "text")]
            assert (values, process.is_collecting()) == ([-(2**40), 0, None], True)
        with live.image(parent) as image:
            assert PythonProcess.find(image).is_collecting() is False


@pytest.mark.parametrize(
    ("raised", "message"),
    [
        ("ValueError('größe 😀')", "größe 😀"),
        ("KeyError('lr')", "'lr'"),
        ("OSError(28, 'No space left')", "28, 'No space left'"),
        ("SystemExit(3)", "3"),
        ("RuntimeError(object())", "…"),
        ("RuntimeError(type('S', (str,), {})('of a subclass'))", "of a subclass"),
        ("RuntimeError('\\ud800')", "\\ud800"),
        ("RuntimeError('x' * 10**6)", "x" * 4096),
        ("KeyboardInterrupt", ""),
    ],
    ids=range(9),
)
def test_an_exceptions_message_is_made_of_its_simple_arguments(tmp_path, raised, message):
    with parked(sys.executable, tmp_path, f"try: raise {raised}\nfinally: park()") as (pid, _):
        assert threads_of(pid)[pid].handling.message == message


def test_frames_that_lead_in_a_circle_are_read_once(tmp_path):
    source = """if True:
        import ctypes
        def address(frame):
            if sys.version_info < (3, 11):
                return id(frame)
            return ctypes.c_size_t.from_address(id(frame) + 24).value  # f_frame
        def tie():
            own, caller = address(sys._getframe()), address(sys._getframe(1))
            words = (ctypes.c_size_t * 16).from_address(own)
            words[list(words).index(caller)] = own
            os.write(1, b"[0]\\n") and LOCK.acquire()
        tie()
    """
    with parked(sys.executable, tmp_path, source) as (pid, _):
        stack = threads_of(pid)[pid].stack
    assert ([frame.function for frame in stack.frames], stack.complete) == (["tie"], False)


def test_a_program_that_is_not_python_has_none():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        cat.stdin.write(b"\n")
        cat.stdout.readline()
        with live.image(cat.pid) as image:
            assert PythonProcess.find(image) is None


def test_a_version_that_we_do_not_know_is_named(monkeypatch):
    monkeypatch.setattr(reader.locating, "_minor_version", lambda *_: 99)
    with live.image(os.getpid()) as image, pytest.raises(reader.Unreadable, match=r"Python 3\.99"):
        PythonProcess.find(image)


@needs_compiler
@pytest.mark.parametrize("python", PYTHONS)
def test_the_table_of_offsets_is_what_the_headers_give(python):
    if python == sys.executable and not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("needs Python's headers")
    done = call(sys.executable, ROOT / "scripts/python_layouts.py", python)
    heading, *tables = done.stdout.strip().split("\n\n")
    shipped = Path(layout.__file__).with_name("layouts.toml").read_text().strip().split("\n\n")
    assert (heading, bool(tables)) == (shipped[0], True), done.stderr
    assert set(map(fixed_offsets, tables)) <= set(map(fixed_offsets, shipped))


def fixed_offsets(table):
    """Those that are not taken from the running interpreter, where they move between releases."""
    lines = table.split("\n")
    moving = {each.split()[0].removeprefix("published_") for each in lines if "published_" in each}
    moving |= {"interpreter_sys"} if moving else set()
    return tuple(each for each in lines if each.split()[0] not in moving)


@given(st.integers(0, 40), st.integers(1, 40))
def test_a_list_that_leads_in_a_circle_gives_each_link_once(lead, turn):
    links = [8 * (at + 1) for at in range(lead + turn)]
    page = b"".join(each.to_bytes(8, "little") for each in [0, *links[1:], links[lead]])
    objects = Objects(Memory(lambda at, size: page.ljust(4096)[at:][:size]), layout.of(11, False))
    addresses, complete = objects.follow(links[0], 0)
    assert (list(addresses), complete) == (links, False)


def test_the_line_of_every_instruction_of_a_large_module_is_pythons_own():
    pending = [compile(Path(subprocess.__file__).read_text(), "", "exec")]
    for code in pending:
        pending += [each for each in code.co_consts if hasattr(each, "co_lines")]
        for start, _, expected in code.co_lines():
            table, first = code.co_linetable, code.co_firstlineno
            assert line_tables.line(sys.version_info.minor, table, first, start) == expected
    assert len(pending) > 50


@given(st.sampled_from([8, 10, 11]), st.binary(max_size=40), st.integers(-2, 400))
def test_a_damaged_line_table_gives_a_line_or_a_value_error(minor, table, offset):
    with contextlib.suppress(ValueError):
        assert isinstance(line_tables.line(minor, table, 1, offset), int | None)


@pytest.mark.parametrize("python", PYTHONS)
def test_daemon_threads_are_told_from_those_that_keep_a_script_alive(tmp_path, python):
    source = """
threads = [threading.Thread(target=park, daemon=each) for each in (True, False, True, False)]
for each in threads[2:]:
    vars(each)  # from now on it has a dict
for each in threads:
    each.start()
    with open("daemons", "a") as file:
        print(each.native_id, each.daemon, file=file)
park()
""".replace("daemons", str(tmp_path / "daemons"))
    with parked(python, tmp_path, source, threads=5) as (pid, _):
        found = {f"{tid} {each.daemon}" for tid, each in threads_of(pid).items() if tid != pid}
    assert found == set((tmp_path / "daemons").read_text().splitlines())
