"""A rewording of a job never changes who is blamed."""

import json
import random
import string
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.report import summary_json

from support import bare_python, supervise, write

SEEDS = range(3)
HEAD = """
import asyncio, ctypes, multiprocessing, os, queue, socket, subprocess, sys, threading, time
FORK = multiprocessing.get_context("fork")
"""
# Names begin with $. $SAY is a message, and $PAUSE a delay. The line to blame ends in `pass`.
JOBS = {
    "a child's crash that is checked": (
        """
        def $a():
            ctypes.string_at(0); pass
        def $b($c):
            return $c.exitcode == 0
        $d = FORK.Process(target=$a)
        $d.start()
        $PAUSE
        $d.join()
        $PAUSE
        if not $b($d):
            raise RuntimeError($SAY)
        """,
        ("crash", "child"),
    ),
    "an error after a crash that was survived": (
        """
        $a = FORK.Process(target=ctypes.string_at, args=(0,))
        $a.start(), $a.join()
        $PAUSE
        $b = 3
        if $b != 1:
            raise ValueError($SAY); pass
        """,
        ("error", "main"),
    ),
    "a lock's holder": (
        """
        $a, $b = threading.Lock(), threading.Event()
        def $c($d):
            with $a:
                $b.set()
                $d.get(); pass
        threading.Thread(target=$c, args=(queue.Queue(),), daemon=True).start()
        $b.wait()
        $PAUSE
        with $a:
            print($SAY)
        """,
        ("hang", "main"),
    ),
    "a queue's producer": (
        """
        def $a($b):
            $PAUSE
            os.read(os.pipe()[0], 1); pass
            $b($SAY)
        $c = FORK.Queue()
        FORK.Process(target=$a, args=($c.put,)).start()
        $c.get()
        """,
        ("hang", "child"),
    ),
    "a task": (
        """
        async def $a($b):
            $PAUSE
            await $b.wait(); pass
        async def $c():
            await asyncio.gather(asyncio.sleep(0), $a(asyncio.Event()))
        asyncio.run($c())
        """,
        ("hang", "main"),
    ),
}
WORDS = [
    "the",
    "worker",
    "process",
    "child",
    "signal",
    "died",
    "crashed",
    "killed",
    "exit",
    "code",
    "139",
    "thread",
    "timeout",
]
WORDS += ["with psutil", "q.put(1)", "done.set()", "SIGSEGV", "Fehler", "returncode", "rank"]
IDLE = [
    "lambda: socket.create_server(('127.0.0.1', 0)).accept()",
    "lambda: queue.Queue().get()",
    "lambda: os.read(os.pipe()[0], 1)",
    "lambda: [time.sleep(0.4) for _ in iter(int, 1)]",
    "threading.Event().wait",
]


def reworded(source, seed):
    chance = random.Random(seed)

    def words():
        return " ".join(chance.sample(WORDS, 4))

    names = chance.sample(["worker", "done", "lock", "rc", "x", "monitor", "größe", "status"], 4)
    values = dict(zip("abcd", names, strict=True))
    values |= {"SAY": repr(words()), "PAUSE": f"time.sleep({chance.choice([0, 0.1, 0.3])})"}
    lines = string.Template(textwrap.dedent(source)).substitute(values).strip().split("\n")
    idle = chance.sample(IDLE, chance.randrange(4))
    threads = [f"threading.Thread(target={each}, daemon=True).start()" for each in idle]
    return HEAD + "".join(f"{line}  # {words()}\n" for line in threads + lines)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    python = bare_python(tmp_path_factory.mktemp("target"))
    cases = [(name, seed) for name in JOBS for seed in SEEDS]

    def run(folder, case):
        script = write(folder / "victim.py", reworded(JOBS[case[0]][0], repr(case)))
        diagnosis = diagnose(supervise(folder, python, script, stall=1.5))
        return script.read_text().split("\n"), json.loads(summary_json.render(diagnosis))

    folders = [tmp_path_factory.mktemp("job") for _ in cases]
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(cases, pool.map(run, folders, cases), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", JOBS)
def test_words_names_comments_idle_threads_and_delays_change_nothing(answers, name, seed):
    lines, answer = answers[name, seed]
    own = next(each for each in answer["python"] if each["file"].endswith("victim.py"))
    assert (answer["outcome"], answer["role"]) == JOBS[name][1]
    assert "; pass" in lines[own["line"] - 1]
    assert {step["basis"] for step in answer["chain"]} == {"observed"}


@pytest.mark.parametrize("name", ["Source", "generator", "function", "frame", "code"])
def test_a_class_may_have_the_name_of_a_built_in_type(tmp_path, name):
    source = f"""
        import queue, threading, time
        class {name}:
            def __init__(self):
                self.batches = queue.Queue()
            def fill(self):
                time.sleep(600)
                self.batches.put(1)
        def main():
            source = {name}()
            threading.Thread(target=source.fill).start()
            source.batches.get()
        main()
    """
    script = write(tmp_path / "victim.py", source)
    chain = diagnose(supervise(tmp_path, bare_python(tmp_path), script, stall=1.5)).chain
    assert (chain.failure.python.frames[0].function, chain.basis) == ("fill", "observed")
