"""Files, pipes and readers behave under `torchcrash run` as they do without it."""

import ast
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.capture.output.echo import whole_lines

from support import TORCHCRASH, call, is_alive, only_record, wait_until, write

RUN = (TORCHCRASH, "run", "--")


@pytest.mark.parametrize("redirect", [">job.log 2>&1", ">>job.log 2>&1", ">>job.log 2>>job.log"])
def test_a_file_is_the_jobs_own_and_the_record_has_only_what_the_job_wrote(tmp_path, redirect):
    (tmp_path / "job.log").write_text("yesterday\n")
    job = "import os; os.write(1, b'one\\n'); os.fsync(1); os.write(2, b'two\\n'); os.fsync(2)"
    line = f'{{ echo before; "$@"; }} {redirect}'
    assert (
        call("sh", "-c", line, "sh", *RUN, sys.executable, "-c", job, cwd=tmp_path).returncode == 0
    )
    assert (tmp_path / "job.log").read_text().endswith("before\none\ntwo\n")
    assert only_record(tmp_path).output == "one\ntwo\n"


def test_a_log_that_is_emptied_by_a_rotation_is_followed(tmp_path):
    job = "seq 1000; until grep -qs 1000 */*/output.log; do sleep 0.05; done; : >job.log; echo last"
    call("sh", "-c", '"$@" >>job.log', "sh", *RUN, "sh", "-c", job, cwd=tmp_path)
    assert only_record(tmp_path).output.endswith("999\n1000\nlast\n")


@pytest.mark.parametrize("redirect", [">", ">>"])
def test_the_end_of_a_flood_into_a_file_is_in_the_record(tmp_path, redirect):
    job = "yes step | head -c 40000000; echo last"
    call("sh", "-c", f'"$@" {redirect}job.log', "sh", *RUN, "sh", "-c", job, cwd=tmp_path)
    assert only_record(tmp_path).output.endswith("step\nlast\n")
    assert (tmp_path / "job.log").stat().st_size == 40000005
    (tmp_path / "job.log").unlink()


@pytest.mark.parametrize("line", ['"$@" >/dev/full', 'ulimit -f 1000; "$@" >job.log'])
def test_a_write_that_fails_fails_for_the_job(tmp_path, line):
    done = call(
        "sh", "-c", line, "sh", *RUN, sys.executable, "-c", "print('x' * 2000000)", cwd=tmp_path
    )
    assert done.returncode == 1
    assert "raised OSError" in done.stderr


def test_an_unfinished_line_of_one_stream_does_not_swallow_a_line_of_the_other(tmp_path):
    job = "printf 'step 1'; until grep -qs step torchcrash-results/*/output.log; do sleep .1; done"
    done = call(*RUN, "sh", "-c", f"{job}; echo failed >&2", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("step 1", "failed\n")
    assert only_record(tmp_path).output == "step 1\nfailed\n"


def test_a_daemon_holds_only_the_descriptors_that_it_has_kept(tmp_path):
    job = "sleep 1000 >/dev/null 3>&- & echo $!"
    line = 'pid=$("$@" 3>&1 2>errors.fifo); echo $pid'
    os.mkfifo(tmp_path / "errors.fifo")
    with open(tmp_path / "errors.fifo", "r+b", buffering=0):
        pid = int(call("sh", "-c", line, "sh", *RUN, "sh", "-c", job, cwd=tmp_path).stdout)
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)


def test_two_jobs_on_one_pipe_tear_no_line(tmp_path):
    job = "import os, sys\nfor _ in range(20000): os.write(1, sys.argv[1].encode() * 99 + b'\\n')"
    source, sink = os.pipe()
    jobs = [
        subprocess.Popen([*RUN, sys.executable, "-c", job, letter], stdout=sink, cwd=tmp_path)
        for letter in "ab"
    ]
    os.close(sink)
    wait_until(lambda: len(list(tmp_path.rglob("record.json"))) == 2)  # both wait for the reader
    with open(source) as lines:
        assert set(lines) == {"a" * 99 + "\n", "b" * 99 + "\n"}
    assert [each.wait() for each in jobs] == [0, 0]


@given(st.lists(st.integers(0, 6000), max_size=30), st.booleans())
def test_a_piece_is_whole_lines_that_a_pipe_takes_at_once_or_one_line(lengths, has_end):
    data = b"\n".join(b"x" * length for length in lengths) + b"\n" * has_end
    *pieces, last = whole_lines(data)
    assert b"".join([*pieces, last]) == data
    assert all(len(each) <= 4096 or b"\n" not in each[:-1] for each in (*pieces, last))
    assert all(each.endswith(b"\n") for each in (pieces if last else pieces[:-1]))


SHARING = """
import os, sys, time
def wait(name):
    while not os.path.exists(name):
        time.sleep(0.02)
if sys.argv[1] == "other":
    wait("up")
    raise RuntimeError("the other job's error")
print("our line", flush=True)
os.fsync(1)
open("up", "w").close()
wait("over")
sys.exit("our message")
"""


def check_shared_log(folder):
    record, log = only_record(folder), (folder / "job.log").read_text()
    assert (record.output, record.exceptions) == ("our line\nour message\n", ())
    assert log.count("the other job's error\n") == 1
    assert log.index("our line\n") < log.index("our message\n") < log.index("exited 1")


def test_another_job_that_writes_to_the_same_log_is_not_in_the_record(tmp_path):
    job = f"{sys.executable} {write(tmp_path / 'job.py', SHARING)}"
    line = f'{{ "$@" {job} ours & {job} other; touch over; wait; }} >job.log 2>&1'
    call("sh", "-c", line, "sh", *RUN, cwd=tmp_path)
    check_shared_log(tmp_path)


@pytest.mark.parametrize("mode", ["w", "a"])
def test_nor_is_one_that_a_launcher_starts_later(tmp_path, mode):
    job = (sys.executable, write(tmp_path / "job.py", SHARING))
    with open(tmp_path / "job.log", mode) as log:
        options = {"cwd": tmp_path, "stdout": log, "stderr": log}
        with subprocess.Popen([*RUN, *job, "ours"], **options):
            wait_until((tmp_path / "up").exists)
            subprocess.run([*job, "other"], check=False, **options)
            (tmp_path / "over").touch()
    check_shared_log(tmp_path)


def test_a_job_that_has_a_file_to_itself_gets_that_very_file(tmp_path):
    call("sh", "-c", '"$@" >job.log 2>&1; :', "sh", *RUN, "readlink", "/dev/fd/1", cwd=tmp_path)
    assert (tmp_path / "job.log").read_text() == f"{tmp_path}/job.log\n"


def test_a_shared_log_gets_all_output_after_the_supervisor_and_its_relay_are_killed(tmp_path):
    job = """
        for pid in $(cat /proc/$PPID/task/*/children) $PPID; do [ $pid = $$ ] || kill -9 $pid; done
        seq 500000; echo last; kill -9 0
    """
    line = ("sh", "-c", 'exec "$@" >>job.log 2>&1', "sh", *RUN, "sh", "-c", f"sleep 0.3; {job}")
    call(*line, cwd=tmp_path, start_new_session=True)
    wait_until(lambda: "last" in (tmp_path / "job.log").read_text())
    lines = (tmp_path / "job.log").read_text().splitlines()
    assert lines == [*map(str, range(1, 500001)), "last"]


def relayed(folder, pattern, script):
    """The count of matches and the notes, once the search has seen every line."""
    program = f"""
        import subprocess, sys, time, pathlib
        from pytest_torchcrash.capture.output.relay import Relay
        relay = Relay(pathlib.Path("output.log"), True, list, {pattern!r})
        subprocess.run(["sh", "-c", {script!r}], stdout=relay.streams[1], stderr=relay.streams[2])
        delivered = relay.state.matches
        seen = 0
        while not seen or seen != relay.state.matches:
            seen = relay.state.matches
            time.sleep(0.3)
        pathlib.Path("found").write_text(repr((delivered, seen, relay.finish().notes)))
    """
    call(sys.executable, write(folder / "relayed.py", program), cwd=folder)
    return ast.literal_eval((folder / "found").read_text())


def test_lines_of_either_stream_that_match_the_pattern_of_progress_are_counted(tmp_path):
    script = r"printf 'step 1\r\nwait\nst'; printf 'step 2\r' >&2; sleep .1; printf 'ep 3\nstep 4'"
    assert relayed(tmp_path, r"^step \d$", script)[1:] == (3, [])


def test_a_slow_pattern_holds_no_output_up_and_counts_as_progress(tmp_path):
    delivered, _, notes = relayed(tmp_path, "(a+)+b", f"yes {'a' * 60} | head -c 500000")
    assert delivered == 0
    assert "too slow" in notes[0]
