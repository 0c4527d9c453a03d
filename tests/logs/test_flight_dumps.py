"""Folders of flight recorder dumps: whole, partial, damaged and hostile."""

import json
import os
import pickle
import pickletools
import random
import sys

import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.logs import loading
from pytest_torchcrash.report import terminal

from support import SHARED, TORCHCRASH, call

# Runs a command, and prints the peak memory of its largest process in KiB.
WITH_PEAK = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)
"""


def dump(called, finished):
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "profiling_name": "nccl:all_reduce",
            "input_sizes": [[2, 2]],
            "frames": [{"name": "step", "filename": "train.py", "line": 7}],
            "state": "completed" if number <= finished else "scheduled",
        }
        for number in range(1, called + 1)
    ]
    config = {"0": {"desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}
    return {"version": "2.5", "pg_config": config, "entries": entries}


WAITING, BEHIND = dump(9, 8), dump(8, 8)


def explain(folder, contents):
    for rank, data in enumerate(contents):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
    (found,) = loading.load(folder)
    return diagnose(found.record)


@pytest.mark.parametrize(
    "encode",
    [
        pickle.dumps,
        lambda data: json.dumps(data).encode(),
        lambda data: json.dumps(data, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda data: json.dumps(data).encode("utf-16"),
    ],
    ids=["pickle", "json", "saved on Windows", "utf-16"],
)
def test_the_rank_that_never_called_is_named(tmp_path, encode):
    diagnosis = explain(tmp_path, map(encode, [WAITING, WAITING, BEHIND, WAITING]))
    assert (diagnosis.outcome, diagnosis.chain.ranks) == ("hang", (2,))
    said = " ".join(terminal.render(diagnosis).split())
    assert "rank 2 never called collective 9 (`all_reduce`), in which ranks 0-1, 3 waited" in said


@pytest.mark.parametrize("last", [[], [b""], [pickle.dumps(WAITING)[:-40]]])
def test_a_rank_with_no_readable_dump_is_the_one_that_the_others_wait_for(tmp_path, last):
    diagnosis = explain(tmp_path, [pickle.dumps(WAITING)] * 3 + last)
    assert (diagnosis.chain.ranks, len(diagnosis.record.notes)) == ((3,), len(last))


def test_a_pickle_that_asks_for_code_runs_none(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TorchcrashError, match=r"asks for code to be run \(posix.mkdir\)"):
        explain(tmp_path, [pickle.dumps(WAITING | {"entries": [Hostile()]})])
    assert not (tmp_path / "ran").exists()


def damage(whole, chance):
    """A changed byte, a lost or doubled stretch, or an opcode with a large number after it."""
    at, length = chance.randrange(2, len(whole)), chance.randrange(1, 40)
    opcode = chance.choice(pickletools.opcodes).code.encode("latin-1")
    number = (1 << chance.randrange(20, 63)).to_bytes(8, "little")
    return chance.choice(
        [
            whole[:at] + chance.randbytes(1) + whole[at + 1 :],
            whole[:at] + whole[at + length :],
            whole[:at] + whole[at - length :],
            whole[:at] + opcode + number + whole[at:],
            whole[:-1] + opcode + number[:4] + pickle.STOP,
        ]
    )


def test_a_damaged_dump_is_read_or_noted_in_little_memory(tmp_path):
    chance = random.Random(0)
    for rank in range(200):
        whole = pickle.dumps(WAITING, chance.randrange(2, 6))
        (tmp_path / f"trace_{rank}").write_bytes(damage(whole, chance) if rank else whole)
    done = call(sys.executable, "-c", WITH_PEAK, TORCHCRASH, "explain", tmp_path)
    assert (done.stdout.split()[0], done.stderr) == ("HANG", "")
    assert int(done.stdout.split()[-1]) < 150 << 10


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize(
    "harm",
    [
        pickle.LONG_BINPUT + (1 << 25).to_bytes(4, "little"),
        pickle.BYTEARRAY8 + (1 << 30).to_bytes(8, "little"),
        pickle.EMPTY_SET * 1_000_000,
        pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 80 + pickle.NONE + pickle.SETITEM,
    ],
    ids=["an index", "a length", "a repeated byte", "a key that takes years to hash"],
)
def test_a_dump_that_would_take_gigabytes_or_years_is_refused(tmp_path, harm):
    with pytest.raises(TorchcrashError, match=r"rank_0: .* within the limits of \d+ s and \d+ MiB"):
        explain(tmp_path, [pickle.dumps(WAITING, 2)[:-1] + harm + pickle.STOP])


@pytest.mark.skipif(not (SHARED / "flight-recorder").exists(), reason="needs NVIDIA's dumps")
@pytest.mark.parametrize(
    ("name", "injected"), [("gpu_error_1st", (12, 14)), ("lock_gil_2nd", (10, 15))]
)
def test_of_real_nccl_jobs_exactly_the_ranks_with_injected_faults_are_named(name, injected):
    (found,) = loading.load(SHARED / "flight-recorder" / name)
    assert diagnose(found.record).chain.ranks == injected
