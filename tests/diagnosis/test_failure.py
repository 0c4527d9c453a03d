import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.record.model import AfterFailure, Process, Signal

from support import died, record_of, thread

LAUNCHER = Process(pid=1, role="main", ended=9.0, exit_code=1)


def rank(number, **fields):
    return Process(pid=10 + number, parent=1, role="rank", rank=number, **fields)


def raised(number, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in step', error]
    return "".join(f"[rank{number}]: {line}\n" for line in lines)


def test_the_earliest_fault_is_first_whatever_the_order_of_birth():
    late = died(10, "SIGABRT", 3.0, role="rank", rank=0, parent=1)
    early = died(11, "SIGSEGV", 2.0, role="rank", rank=1, parent=1)
    diagnosis = diagnose(record_of(LAUNCHER, late, early))
    assert diagnosis.failure.process is early
    assert [item.fate for item in diagnosis.collateral] == ["died", "exited"]


def test_a_rank_that_lost_its_peer_is_collateral_though_it_exits_first():
    output = raised(0, "RuntimeError: Connection closed by peer") + raised(1, "KeyError: 'x'")
    ranks = rank(0, ended=2.0, exit_code=1), rank(1, ended=3.0, exit_code=1)
    diagnosis = diagnose(record_of(LAUNCHER, *ranks, output=output))
    assert (diagnosis.outcome, diagnosis.failure.process.rank) == ("error", 1)
    assert diagnosis.signature == "KeyError in step"
    assert diagnosis.collateral[0].fate == "lost peer"


def test_a_killed_rank_comes_before_the_abort_that_it_causes():
    killed = died(11, "SIGKILL", 2.0, role="rank", rank=1, parent=1)
    aborted = died(10, "SIGABRT", 3.0, role="rank", rank=0, parent=1)
    assert diagnose(record_of(LAUNCHER, aborted, killed)).failure.process is killed


def test_a_signal_from_outside_is_a_crash_and_one_from_the_launcher_is_not():
    def outcome(sender):
        ended = rank(0, death=Signal("SIGTERM", 2.0, sender=sender))
        return diagnose(record_of(LAUNCHER, ended)).outcome

    assert (outcome(sender=999), outcome(sender=1)) == ("crash", "error")


@pytest.mark.parametrize(
    ("status", "after", "outcome", "basis"),
    [
        (137, None, "crash", "observed"),
        (1, None, "crash", "possible"),
        (1, AfterFailure(collected=2.0, reacted=True), "crash", "observed"),
        (1, AfterFailure(collected=2.0, lines=2), "error", "observed"),
        (0, None, "pass", None),
    ],
)
def test_a_killed_child_counts_only_if_the_command_failed_for_it(status, after, outcome, basis):
    parent = Process(pid=1, role="main", ended=60.0, exit_code=status, threads=(thread(["exit"]),))
    child = died(2, "SIGKILL", role="child", parent=1, aftermath=after)
    found = diagnose(record_of(parent, child))
    assert (found.outcome, found.chain and found.chain.basis) == (outcome, basis)


def test_a_signature_skips_how_the_process_died_and_keeps_where():
    native = [
        "raise",
        "abort",
        "std::terminate()",
        "at::native::f<int>(int)",
        "at::_ops::f::call()",
    ]
    diagnosis = diagnose(record_of(died(1, "SIGABRT", native=[*native, "THPVariable_f"])))
    assert diagnosis.signature == "SIGABRT in at::native::f < THPVariable_f"


def test_a_recursions_signature_is_its_cycle_alone():
    def signature(top, turns):
        return diagnose(record_of(died(1, "SIGSEGV", native=top + ["a", "b"] * turns))).signature

    assert signature(["free"], 900) == signature(["c", "b"], 7000) == "SIGSEGV in recursion of a, b"


def test_a_fault_in_a_parallel_loop_has_one_signature_whichever_thread_meets_it():
    loop = ["at::TensorIteratorBase::serial_for_each", "at::internal::invoke_parallel"]
    kernel = ["at::TensorIteratorBase::for_each", "at::native::fill_kernel", "at::native::fill_out"]
    starter = thread([*loop, ("GOMP_parallel", "libgomp.so.1"), *kernel], tid=1)
    pooled = thread(["at::internal::serial_for_each", *loop, (None, "libgomp.so.1")], tid=2)

    def signature(tid, *threads):
        process = Process(pid=1, role="main", death=Signal("SIGBUS", 1.0, tid=tid), threads=threads)
        return diagnose(record_of(process)).signature

    assert {
        signature(1, starter, pooled),
        signature(2, starter, pooled),
        signature(1, thread([loop[0], *kernel])),
    } == {"SIGBUS in at::native::fill_kernel < at::native::fill_out"}


def test_a_signature_ends_where_python_made_the_call():
    native = ["at::native::f", "_PyEval_EvalFrameDefault", "PyObject_GetIter"]
    assert (
        diagnose(record_of(died(1, "SIGSEGV", native=native))).signature
        == "SIGSEGV in at::native::f"
    )


def test_a_last_frame_in_no_library_is_no_part_of_a_signature():
    def signature(*native):
        return diagnose(record_of(died(1, "SIGSEGV", native=native))).signature

    nowhere = (None, None)
    assert signature("sgemm", nowhere) == signature("sgemm") == "SIGSEGV in sgemm"
    assert signature(nowhere, "sgemm") == "SIGSEGV in ?? < sgemm"
