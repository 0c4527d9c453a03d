"""Where no mode is sure: whose code failed, what to try next, and what to search for."""

import re
import textwrap
import urllib.parse
from typing import NamedTuple

from pytest_torchcrash.diagnosis import Diagnosis, gaps, platforms
from pytest_torchcrash.diagnosis.ranks.standings import ECHOES, Weight
from pytest_torchcrash.graph.failure import Failure
from pytest_torchcrash.knowledge import frames, hints, launchers, lost_peers, packages, waits
from pytest_torchcrash.knowledge.frames import NativeKind, PythonKind
from pytest_torchcrash.knowledge.waits import Wait
from pytest_torchcrash.logs.formats import tracebacks
from pytest_torchcrash.record.model import Record
from pytest_torchcrash.record.stack import NativeFrame
from pytest_torchcrash.record.symbols import shorten
from pytest_torchcrash.report import text

_OF_TORCH = re.compile(r"(CUDA|HIP|cuDNN|NCCL) error|_STATUS_|c10::|report a bug to PyTorch")
_CARRIERS = re.compile(
    r"(?i)lib(stdc\+\+|c\+\+|system_|objc|python)|python[\d.]*(\.exe|\.dll)?$"
    r"|_ctypes\.|_cffi_backend\.|ntdll|kernel(32|base)|ucrt|vcruntime"
)  # these only carry out what another library asked
_PLAIN_WORDS = re.compile(r"[A-Za-z][A-Za-z_ ,'-]{8,}[A-Za-z]")  # no path, number or address
_NEEDS_A_SHELL = re.compile(r"^\w+=|\$[@*{\w]|\\ ")
_ONLY_A_KIND = re.compile(r"Windows' .*|std::\w+( was called)?")
_MAX_QUERY = 80
_WINDOWS_EVENTS = 'wevtutil qe Application /c:3 /rd:true /f:text /q:"*[System[(EventID=1000)]]"'
_KERNEL_LOG = "sudo dmesg -T | grep -i 'killed process'"


class Culprit(NamedTuple):
    """The library or file that failed, the package that it is from, and words to search for."""

    file: str
    package: str | None
    words: str | None


def culprit(failure: Failure, record: Record) -> Culprit | None:
    error = failure.error
    if error and (
        error.type in ("KeyboardInterrupt", tracebacks.UNNAMED)
        or not lost_peers.is_own_failure(error)
    ):
        return None
    if error:
        return _by_python_frame(failure, record)
    if failure.kind == "fault":
        return in_native_code(failure) or _by_python_frame(failure, record)
    is_stuck_by_itself = failure.kind == "hang" and failure.wait in (Wait.NOTHING, Wait.SOCKET)
    # Python's own modules, such as `select`, only wait as they were told to.
    is_pythons = any("/lib-dynload/" in (each.module or "") for each in _own_work(failure)[:1])
    return in_native_code(failure) if is_stuck_by_itself and not is_pythons else None


def where(found: Culprit, record: Record) -> str:
    if not found.package:
        return f"{found.file}."
    package = packages.with_version(found.package, record.environment.target)
    return f"{found.file}, of the package {package}."


def search_link(found: Culprit) -> str | None:
    if not found.words:
        return None
    words = (
        textwrap.shorten(found.words.replace('"', ""), _MAX_QUERY, placeholder="")
        or found.words[:_MAX_QUERY]
    )
    query = urllib.parse.quote_plus(f'is:issue "{words}"')
    if tracker := packages.tracker(found.package):
        return f"https://github.com/{tracker}/issues?q={query}"
    return f"https://github.com/search?type=issues&q={query}"


def advice(diagnosis: Diagnosis, failure: Failure) -> str | None:
    """None where the exception or the chain of waits has said all that there is to say."""
    record = diagnosis.record
    weight = diagnosis.chain.weight if diagnosis.chain else None
    if weight is Weight.TIMED_OUT or (weight is Weight.LOST and failure.kind != "hang"):
        return (
            "This process only waited for another, or lost it. Read the logs of the other ranks"
            " and hosts, and start with the one that ends first."
        )
    if failure.kind == "error" and (weight in ECHOES or (record.log and not failure.error)):
        return _for_a_report(failure)
    if hint := hints.of(failure.words):
        return hint.advice
    if failure.error and failure.error.type == tracebacks.UNNAMED:
        return "The exception is on the last line of the traceback. Paste it down to there."
    if failure.kind == "hang" and failure.wait in waits.FOR_RANKS and record.log:
        return "Take the stacks of every rank. The one that is somewhere else holds up the rest."
    if failure.kind == "fault":
        return _for_a_crash(failure, record)
    return None


def commands(failure: Failure | None, record: Record) -> list[str]:
    """Those that would record what a log lacks. They will be pasted, so its words are quoted."""
    lacking, platform = gaps.of(failure, record), platforms.of(failure, record)
    if failure and failure.error and lacking == ("python",):
        return []  # the traceback was printed, and only left out of the paste
    is_hang = failure is None or failure.kind == "hang"  # a log that only stops
    if platform in ("windows", "macos"):
        if is_hang:
            return ["py-spy dump --pid PID"]
        found = [] if failure and failure.python.frames else ["python -X faulthandler YOUR_SCRIPT"]
        if platform == "macos" and "native" in lacking:
            found.append("ls -t ~/Library/Logs/DiagnosticReports")
        if platform == "windows" and "native" in lacking and failure and failure.python.frames:
            found.append(_WINDOWS_EVENTS)
        return found
    if "sender" in lacking and failure and failure.signal == "SIGKILL":
        return [_KERNEL_LOG]
    is_whole = len(record.command) > 1 and not _NEEDS_A_SHELL.search(" ".join(record.command))
    command = text.command(record.command) if is_whole else "YOUR_COMMAND"
    if is_hang:
        return [f"torchcrash run --stall SECONDS -- {command}", "torchcrash snapshot --pid PID"]
    return [f"torchcrash run -- {command}"]


def _is_own_work(frame: NativeFrame) -> bool:
    is_minor = frames.minor_kind(frame) or NativeKind.C_LIBRARY.matches(frame)
    return bool(frame.library) and not (is_minor or _CARRIERS.match(frame.library or ""))


def _own_work(failure: Failure) -> list[NativeFrame]:
    return [each for each in frames.innermost_call(failure.native.frames) if _is_own_work(each)]


def in_native_code(failure: Failure) -> Culprit | None:
    own = _own_work(failure)
    if not own:
        return None
    names = (shorten(f.function) for f in own if f.function and f.module == own[0].module)
    words = next((each for each in names if not each.startswith("std::")), own[0].library)
    return Culprit(own[0].library or "", packages.of(own[0].module or ""), words)


def _by_python_frame(failure: Failure, record: Record) -> Culprit | None:
    """The user's own line, or Python's library, is no package's."""
    said = failure.error.summary.partition(": ")[2] if failure.error else failure.words
    if _ONLY_A_KIND.fullmatch(said):
        said = ""
    words = max(_PLAIN_WORDS.findall(said.partition("\n")[0]), key=len, default=None)
    for frame in failure.python.frames[:1]:
        if not frames.is_users(frame, record) and (package := packages.of(frame.file)):
            file = re.sub(r".*-packages/", "", frame.file.replace("\\", "/"))
            return Culprit(file, package, words or frame.function)
    if _OF_TORCH.search(failure.words):
        return Culprit("", "torch", words)
    return Culprit("", None, words) if failure.kind == "fault" else None


def _for_a_report(failure: Failure) -> str | None:
    if failure.error and failure.error.type == "KeyboardInterrupt":
        return "Ctrl-C shows only where it waited. Take the stacks of its workers while it hangs."
    if failure.process.command == ("kernel",):
        return (
            "A notebook hides why its kernel died. `torchcrash jupyter install` adds a kernel that"
            " says why. Or read the log of the Jupyter server."
        )
    if failure.role == "worker":
        return (
            "The worker's own error is higher up in the output. If it is not there, "
            "num_workers=0 raises it in the main process."
        )
    is_launcher = failure.role == "rank" or (failure.error and launchers.is_report(failure.error))
    whose = "that rank's log" if is_launcher else "the log of the process that failed"
    return f"This only reports an end. The real traceback is higher up, or in {whose}."


def _for_a_crash(failure: Failure, record: Record) -> str | None:
    in_import = PythonKind.LOADS_MODULE.is_in(failure.python.frames[:3])
    if in_import or NativeKind.LOADER.is_in(failure.native.frames):
        check = (
            "pip check"
            if platforms.of(failure, record) in ("windows", "macos")
            else "torchcrash doctor"
        )
        return (
            "It died as a library was loaded or unloaded. Try that import alone, and before the"
            f" others. `{check}` looks for packages that do not fit together."
        )
    if record.log:
        return None  # it has the commands that capture more
    if "ipykernel_launcher" in record.command:
        return "`torchcrash reduce NOTEBOOK --out repro.py` cuts the notebook down to what crashes."
    return (
        "`torchcrash probe -- COMMAND` runs it again with one change at a time, such as no "
        "workers or one thread, and says which ones end the crash."
    )
