import sys
import textwrap

import pytest

from pytest_torchcrash import simcuda
from pytest_torchcrash.capture.job import Limits
from pytest_torchcrash.probe import origins, probe_run
from pytest_torchcrash.runs.containment.session import Containment
from pytest_torchcrash.runs.start import RunRequest

from support import OLD_PYTHON, PATIENCE, needs_old_torch, write

FORKING = """
import gc, os
class Handle:
    def __init__(self, fatal=True):
        self.fatal, self.owner = fatal, os.getpid()
    def __del__(self):
        if self.fatal and self.owner != os.getpid():
            os.abort()
gc.disable()
harmless = [Handle(False)]
harmless.append(harmless)
del harmless
alive = [Handle()]
alive.append(alive)
{}
if not os.fork():
    gc.collect()
    os._exit(0)
os.wait()
"""
CYCLES = {
    "Step.me -> Step, through Step.handle -> Handle": """
        class Step:
            def __init__(self, handle):
                self.handle, self.me = handle, self
        handle = Handle()
        Step(handle)  # origin
        del handle
    """,
    "dict['self'] -> dict, through dict['all'] -> list[1] -> Handle": """
        handles = [0, Handle()]
        note = {"all": handles}  # origin
        import asyncio  # tracing pauses for this
        note["self"] = note
        del note, handles
    """,
    "cell -> function again() -> tuple": """
        def make(handle):
            def again():  # origin
                return again, handle
        make(Handle())
    """,
    "Feeder.source -> generator batches(), through generator batches() -> Handle": """
        class Feeder:
            def batches(self):
                handle = Handle()
                yield
        feeder = Feeder(); feeder.source = feeder.batches()  # origin
        next(feeder.source)
        del feeder
    """,
}


def trace(folder, tracer, source, python=sys.executable, **variables):
    command = (python, write(folder / "job.py", source).name)
    job = RunRequest(command, folder, directory=str(folder), variables=variables)
    done = probe_run.once(Containment(uncontained=True), job, Limits(timeout=PATIENCE), tracer)
    return origins.read(tracer, done, done.diagnosis)


def marked(path, mark="# origin"):
    (line,) = [at for at, text in enumerate(path.read_text().split("\n"), 1) if mark in text]
    return path.name, line


@pytest.mark.parametrize("cycle", CYCLES, ids=["instance", "dict", "closure", "generator"])
def test_the_cycle_to_blame_is_the_one_whose_freeing_kills(tmp_path, cycle):
    origin = trace(tmp_path, "garbage", FORKING.format(textwrap.dedent(CYCLES[cycle])))
    assert (origin.file, origin.line) == marked(tmp_path / "job.py")
    assert cycle in origin.detail
    assert origin.detail.endswith("at that fork: 2 Handle.")


def test_harmless_garbage_is_not_blamed_for_another_crash(tmp_path):
    assert trace(tmp_path, "garbage", FORKING.format("") + "os.abort()") is None


def test_of_many_tensors_in_cycles_the_one_that_needs_cuda_is_named(tmp_path, cuda_build):
    source = """
        import gc, torch
        gc.disable()
        def keep(tensor):
            note = {"tensor": tensor}  # origin
            note["self"] = note
        plain = [torch.ones(5).cuda()]
        plain.append(plain)
        used = torch.ones(3).cuda()  # tensor
        used.record_stream(torch.cuda.Stream())
        keep(used)
        del plain, used
        list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork"))
    """
    origin = trace(tmp_path, "garbage", source, **simcuda.variables())
    assert (origin.file, origin.line) == marked(tmp_path / "job.py")
    made = marked(tmp_path / "job.py", "# tensor")[1]
    assert origin.detail.startswith(f"A Tensor (cuda:0, shape [3]), made at job.py:{made},")


SMALL_STACK = """
    import resource, threading, torch
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 19, 1 << 19))
    threading.stack_size(1 << 19)
    weight = torch.ones(2, requires_grad=True)
"""


@needs_old_torch
def test_the_chain_to_blame_is_the_one_that_is_freed_and_not_the_longest(tmp_path):
    helper = """
        def fill(out, at, value):
            out[at % 2].copy_(value)  # origin
    """
    write(tmp_path / "helper.py", helper)
    source = """
    from helper import fill
    def work():
        out, kept = torch.zeros(2), torch.zeros(2)
        for at in range(9000):
            fill(out, at, weight[0])  # caller
        for at in range(10000):
            kept[0] = weight[1]
        del out
    threading.Thread(target=work).start()
    """
    origin = trace(tmp_path, "chain", SMALL_STACK + source, OLD_PYTHON)
    assert (origin.file, origin.line) == marked(tmp_path / "helper.py")
    caller = marked(tmp_path / "job.py", "# caller")[1]
    assert (
        f"9,000 of them CopySlices nodes by this line, called from job.py:{caller}" in origin.detail
    )


@needs_old_torch
def test_the_write_is_blamed_among_other_ops_and_when_the_crash_comes_at_exit(tmp_path):
    source = """
    out, state = torch.zeros(2, 2), weight
    for at in range(9000):
        state = torch.tanh(state + weight)  # a longer chain, but one that is freed in a loop
        out[1] = state  # origin
    del state
    """
    origin = trace(tmp_path, "chain", SMALL_STACK + source, OLD_PYTHON)
    assert (origin.file, origin.line) == marked(tmp_path / "job.py")
    assert "9,000 of them CopySlices" in origin.detail
