import json

import pytest

from support import NULL_READ, capture, torchcrash


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, source in (("crash", NULL_READ), ("pass", "")):
        (folder / name).mkdir()
        capture(folder / name, source)
    return folder


def test_json_describes_the_first_failure(runs):
    found = json.loads(torchcrash("explain", runs / "crash/record.json", "--json").stdout)
    expected = {"version": 1, "outcome": "crash", "signal": "SIGSEGV", "role": "main"}
    assert found.items() >= (expected | {"rank": None, "mode": None, "candidates": []}).items()
    assert found["depth"] == len(found["native"])
    assert found["native"][0]["module"].startswith("libc")
    assert found["python"][-1] == {
        "file": str(runs / "crash/victim.py"),
        "line": 2,
        "function": "<module>",
    }


def test_of_a_folder_of_records_the_failures_are_shown(runs):
    done = torchcrash("explain", runs)
    assert (done.returncode, done.stdout.count("CRASH"), done.stdout.count("PASS")) == (0, 1, 0)
    assert torchcrash("explain", runs / "pass").stdout.startswith("PASS  no process failed")


def test_what_cannot_be_read_exits_2_with_the_cause(runs, tmp_path):
    (tmp_path / "cut.json").write_bytes((runs / "crash/record.json").read_bytes()[:500])
    for name, cause in (("cut.json", "truncated"), ("gone", "no such file"), (".", "no record")):
        done = torchcrash("explain", name, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (2, "")
        assert done.stderr.startswith(f"torchcrash: {name}: ")
        assert cause in done.stderr


def test_modes_lists_the_catalogue_and_describes_one():
    rows = [line.split(maxsplit=1) for line in torchcrash("modes").stdout.splitlines()]
    assert ["forked-worker-gc", "DDP with num_workers>0"] in rows
    assert "Fixed in  torch 2.13" in torchcrash("modes", "autograd-teardown-overflow").stdout
    assert 'Did you mean "fork-after-openmp"?' in torchcrash("modes", "fork-openmp").stderr
