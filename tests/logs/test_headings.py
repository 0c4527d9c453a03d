"""An exception that a framework's process raised, and that another process then printed."""

import textwrap

import pytest

from pytest_torchcrash.logs.formats import tracebacks

DRIVER = """\
Traceback (most recent call last):
  File "/app/train.py", line 20, in <module>
    main()
  File "/env/site-packages/{file}", line 9, in {function}
    raise error
"""
FRAMES = """\
  File "/app/train.py", line 7, in step
    raise ValueError("the loss diverged")
ValueError: the loss diverged
"""
WORKER = f"Traceback (most recent call last):\n{FRAMES}"
LOST_PEER = textwrap.dedent("""\
    Traceback (most recent call last):
      File "/app/train.py", line 8, in average
        all_reduce(loss)
    RuntimeError: Connection closed by peer [127.0.0.1]:12678
""")
RAY = DRIVER.format(file="ray/_private/worker.py", function="get_objects")
RAY_TASK = "ray.exceptions.RayTaskError(ValueError): \x1b[36mray::{}()\x1b[39m (pid=7, ip=::1)\n"
RAY_TRAIN = f"{RAY}ray.train.WorkerGroupError: Training failed due to worker errors:\n"
SUBMITIT = DRIVER.format(file="submitit/core/core.py", function="results") + (
    "submitit.core.utils.FailedJobError: Job (task=0) failed during processing with trace:\n"
    f"{'-' * 22}\n{WORKER}\n{'-' * 22}\nYou can check full logs with 'job.stderr(0)'\n"
)
WARNING = "/env/site-packages/gymnasium/vector/async_vector_env.py:555: UserWarning: \x1b[31mERROR:"
GYMNASIUM = (
    f"{WARNING} Received the following error from Worker-1 - Shutting it down\x1b[0m\n"
    f"  self._raise_if_errors(successes)\n{WARNING} {WORKER}\x1b[0m\n"
)
RAISED_AGAIN = DRIVER.format(file="gym/vector/async_vector_env.py", function="_raise_if_errors")
OUTER_TASK = '  File "/app/train.py", line 12, in outer\n    ray.get(inner.remote())\n'


@pytest.mark.parametrize(
    ("output", "name", "rank"),
    [
        (RAY + RAY_TASK.format("Learner.train") + FRAMES, "ray::Learner.train", None),
        (
            RAY + RAY_TASK.format("outer") + OUTER_TASK + RAY_TASK.format("inner") + FRAMES,
            "ray::inner",
            None,
        ),
        (f"{RAY_TRAIN}[Rank 1 Error Snippet]:\n{WORKER}", None, 1),
        (
            f"{RAY_TRAIN}[Rank 0,2 Error Snippet]:\n{LOST_PEER}\n[Rank 1 Error Snippet]:\n{WORKER}",
            None,
            1,
        ),
        (
            f"{RAY_TRAIN}[Rank 1 Error Snippet]:\n{WORKER}\n[Rank 0 Error Snippet]:\n{LOST_PEER}",
            None,
            1,
        ),
        (SUBMITIT, None, None),
        (
            f"{GYMNASIUM}{RAISED_AGAIN}ValueError: the loss diverged\n",
            "Worker<AsyncVectorEnv>-1",
            None,
        ),
    ],
    ids=["actor", "nested", "rank", "peers first", "peers last", "submitit", "gymnasium"],
)
def test_the_workers_frames_lead_and_the_drivers_are_kept(output, name, rank):
    (error,) = [each for each in tracebacks.parse(output) if each.fatal]
    assert (error.type, error.message) == ("ValueError", "the loss diverged")
    assert [frame.function for frame in error.stack.frames] == ["step"]
    assert error.relayed_at.frames[-1].line == 20
    assert (error.origin, error.process_name, error.rank) == ("pool", name, rank)


def test_a_later_exception_of_the_drivers_own_is_not_the_workers():
    own = DRIVER.format(file="yaml/loader.py", function="load") + "ValueError: a bad setting\n"
    _, last = tracebacks.parse(GYMNASIUM + own)
    assert (last.message, last.origin, last.process_name) == ("a bad setting", None, None)


def test_a_heading_without_a_traceback_is_part_of_the_message():
    (error,) = tracebacks.parse(f"{RAY_TRAIN}[Rank 1 Error Snippet]:\nA health check failed.\n")
    assert error.type == "ray.train.WorkerGroupError"
    assert error.message.endswith("A health check failed.")
