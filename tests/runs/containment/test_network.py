"""Altered code reaches only loopback. Each test has a network of its own, with nothing else."""

import shutil
import sys
from pathlib import Path

import pytest

from support import TORCHCRASH, call, write

SENDS = """
    import contextlib, socket
    for host in ("192.0.2.1", "127.0.0.1"):
        with contextlib.suppress(OSError):
            socket.create_connection((host, 8000)).send(f"connect {host}".encode())
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(f"sendto {host}".encode(), (host, 8000))
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendmsg([f"sendmsg {host}".encode()], [], 0, (host, 8000))
    own = socket.create_server(("192.0.2.1", 8001))  # as a rank does, by the machine's name
    socket.create_connection(("192.0.2.1", 8001))
"""
CONTAINS = """
    import pathlib, sys
    from pytest_torchcrash.runs.containment.session import Containment
    from pytest_torchcrash.runs.start import RunRequest
    request = RunRequest((sys.executable, "job.py"), pathlib.Path.cwd())
    assert not Containment().run(request, offline=sys.argv[1] == "True").output
"""


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # it is root in there, and root's leases are closed
    if not shutil.which("unshare") or call("unshare", "-rn", "true").returncode:
        pytest.skip("needs a network namespace")
    server = Path(__file__).with_name("in_own_network.py")
    return lambda *command: call("unshare", "-rn", sys.executable, server, *command, cwd=tmp_path)


@pytest.mark.parametrize(
    ("offline", "hosts"), [(True, ["127.0.0.1"]), (False, ["127.0.0.1", "192.0.2.1"])]
)
def test_only_an_unaltered_run_keeps_its_network(tmp_path, isolated, offline, hosts):
    write(tmp_path / "job.py", SENDS)
    done = isolated(sys.executable, write(tmp_path / "contains.py", CONTAINS), offline)
    assert done.returncode == 0, done.stderr
    ways = ("connect", "sendmsg", "sendto")
    assert sorted(done.stdout.splitlines()) == [f"arrived: {a} {b}" for a in ways for b in hosts]


def test_a_job_that_needs_its_network_is_told_why_it_cannot_be_reduced(tmp_path, isolated):
    code = (
        "import os, socket\nsocket.create_connection(('192.0.2.1', 8000)).send(b'job')\nos.abort()"
    )
    write(tmp_path / "train.py", code)
    done = isolated(TORCHCRASH, "reduce", "--out", "small.py", "--", sys.executable, "train.py")
    assert (done.returncode, done.stdout) == (2, "arrived: job\n")
    said = " ".join(done.stderr.split())
    assert "port 8000. If the job needs that, give it a local copy, or give --uncontained." in said
