"""Modes that rest on who holds or shares something, and the programs that only look like them."""

import pytest

from pytest_torchcrash.diagnosis import diagnose

from support import ROOT, capture

HANGS = [
    "asyncio-lock-across-loops/repro.py",
    "fork-after-thread-pool/repro_event_loop.py",
    "gil-deadlock/repro.py",
    "lock-taken-twice/repro.py",
    "non-daemon-child-blocks-exit/repro.py",
    "stopped-by-terminal/repro.py",
    "waiting-for-input/repro.py",
]
LOOKALIKES = {
    "the GIL is held through a sleep": """
        import ctypes, threading, time
        threading.Thread(target=time.sleep, args=[0.1]).start()
        ctypes.PyDLL(None).pause()
    """,
    "another thread holds the lock": """
        import threading, time
        lock, taken = threading.Lock(), threading.Event()
        def hold():
            with lock:
                taken.set()
                time.sleep(99)
        threading.Thread(target=hold).start()
        taken.wait()
        with lock:
            pass
    """,
    "a pipe is read that is not its input": "import os\nos.read(os.pipe()[0], 1)",
    "a child that nobody joins is stuck by itself": """
        import multiprocessing, time
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[99]).start()
    """,
    "one loop's task waits for an event": """
        import asyncio
        async def main():
            await asyncio.Event().wait()
        asyncio.run(main())
    """,
    "an array's mapping is still open": """
        import ctypes, mmap
        view = mmap.mmap(-1, 4096)
        ctypes.string_at(1 << 40)
    """,
}


def modes_of(folder, source):
    found = diagnose(capture(folder, source, timeout=1.5, fair=True))
    assert found.outcome != "pass"
    return [each.mode.id for each in found.candidates]


@pytest.mark.parametrize("script", HANGS)
def test_a_hang_is_recognised_as_its_own_mode_and_no_other(tmp_path, script):
    source = (ROOT / "repros" / script).read_text()
    assert modes_of(tmp_path, source) == [script.partition("/")[0]]


@pytest.mark.parametrize("case", LOOKALIKES)
def test_a_program_that_only_looks_like_one_gets_no_mode(tmp_path, case):
    assert modes_of(tmp_path, LOOKALIKES[case]) == []


def test_a_task_whose_loop_sleeps_through_its_waking_ends_the_chain(tmp_path):
    source = (ROOT / "repros/asyncio-lock-across-loops/repro.py").read_text()
    source = source.replace("arms = [", "shared = [lock]\narms = [")
    failure = diagnose(capture(tmp_path, source, timeout=1.5, fair=True)).failure
    assert "act" in [each.function for each in failure.python.frames]


def test_an_array_over_a_closed_mapping_is_found_inside_a_container(tmp_path):
    source = """
        import mmap, numpy
        def load():
            with mmap.mmap(-1, 1 << 24) as view:
                return {"rows": [numpy.ndarray(1 << 24, "u1", view)[1 << 23 :]]}
        batch = load()
        batch["rows"][0].sum()
    """
    assert capture(tmp_path, source).processes[0].closed_mmap == "at_fault"
