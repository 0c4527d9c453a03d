"""What a parent's exception tells of a child's end. A parent may look long after it happened."""

import posixpath
import re

from pytest_torchcrash.knowledge import frames, source
from pytest_torchcrash.logs.formats import signals
from pytest_torchcrash.record.exceptions import Traceback
from pytest_torchcrash.record.model import Process, Record

_SPEAKS_OF_A_CHILD = re.compile(
    r"(?i)exit ?(code|status)|exited|return ?code|\brc\b|signal|\bSIG[A-Z]+|died|dead"
    r"|crashed|killed|terminated|subprocess|\b(child|worker|process)\b|\b(ret|status|code) ?!= ?0"
    r"|\b(attempts|retries|restarts)\b"
)
_STATUS = re.compile(
    r"(?i)(?:exit(?:ed with)?[ _]?(?:code|status)|return[ _]?code|\brc|returned(?= -))"
    r"[ =:(]*(-?\d{1,3})\b"
)
_SIGNAL = re.compile(r"\bSIG[A-Z0-9]+\b")
_READS_STATUS = re.compile(
    r"\b(exitcode|returncode)\b|\b(os\.system|subprocess\.call)\(|\.wait\(\) ?!= ?0"
)
_READS_OUTPUT = re.compile(r"(?<!sys)\.stdout\b|\.communicate\(")
_ASKS_IF_ALIVE = re.compile(r"\.is_alive\(\)|\.poll\(\)")
_ONE_DIED = re.compile(
    r"(?i)((sub)?process|worker|child|kernel|server|engine)\b.{0,30}"
    r"\b(died|is dead|crashed|(exited|terminated) (abruptly|unexpectedly)"
    r"|(failed to|did not|didn't|never) (start|c[oa]me up|bec[oa]me (ready|healthy)))\b"
)
_NO_CONNECTION = re.compile(
    r"Connection(Refused|Reset)Error|Connection (refused|reset)|RemoteDisconnected|ConnectError"
    r"|Server disconnected|Cannot connect to host"
)
_MISSING_FILE = re.compile(r"No such file or directory: ['\"]?([^'\"\n]+)")
_HOST = re.compile(r"(?:host[= ]'?|https?://)(?!localhost|127\.|0\.0\.0\.0|\[?::1)[\w\[]")


def statuses(process: Process) -> set[int]:
    """Its end as Python gives it, and as a shell or `sys.exit` passes that on."""
    if process.death is None:
        return {process.exit_code} if process.exit_code else set()
    number = signals.NUMBER_OF.get(process.death.name)
    return {-number, 128 + number, 256 - number} if number else set()


def named_statuses(error: Traceback) -> set[int]:
    names = (each for each in _SIGNAL.findall(error.message) if each in signals.NUMBER_OF)
    return {*map(int, _STATUS.findall(error.message)), *(-signals.NUMBER_OF[n] for n in names)}


def follows_from_a_status(error: Traceback, record: Record) -> bool:
    """Whether the code that raised it had just read how a process ended."""
    return bool(_READS_STATUS.search(code(error, record)))


def follows_from_output(error: Traceback, record: Record) -> bool:
    """Whether the user's code had just read what a child wrote, which may have been cut short."""
    frame = next((each for each in error.stack.frames if frames.is_users(each, record)), None)
    if frame is None:
        return False
    lines = source.lines_around(frame, record)
    before = (text for number, text in lines.items() if number <= (frame.line or 0))
    return any(map(_READS_OUTPUT.search, before))


def says_that_one_is_gone(error: Traceback, record: Record) -> bool:
    lines = code(error, record)
    if "thread" in f"{error.message} {lines}".lower():
        return False
    if error.type == "BrokenPipeError":
        return ".stdin." in lines
    return bool(_ONE_DIED.search(error.message) or _ASKS_IF_ALIVE.search(lines))


def has_lost_a_server(error: Traceback) -> bool:
    """Whether a connection was refused or cut, and it names no other machine."""
    text = " ".join(f"{each.type}: {each.message}" for each in (*error.before, error))
    return bool(_NO_CONNECTION.search(text)) and not _HOST.search(text)


def misses_a_file_of(error: Traceback, child: Process) -> bool:
    """Whether a file is missing which the child's arguments name, or whose folder they name."""
    missing = _MISSING_FILE.search(error.message)
    if missing is None or child.forked:  # a fork has its parent's arguments
        return False
    path = posixpath.normpath(missing[1])
    given = {posixpath.normpath(word.split("=", 1)[-1]) for word in child.command[1:]}
    return not given.isdisjoint({path, posixpath.dirname(path)})


def exits_only_on_a_status(record: Record) -> bool:
    """Whether each way in which the script can exit with a failure is about a process's status."""
    exits = source.failing_exits(record.script.text or "") if record.script else []
    return bool(exits) and all(map(_READS_STATUS.search, exits))


def reworded(error: Traceback) -> Traceback | None:
    """The exception that a handler caught only to raise this one. A fallback may fail by itself."""
    if not (error.before and error.before[-1].stack.frames and error.stack.frames):
        return None
    caught_in, raised_in = error.before[-1].stack.frames[-1], error.stack.frames[0]
    is_same_function = (caught_in.file, caught_in.function) == (raised_in.file, raised_in.function)
    is_raise = bool(re.search(r"\braise\b", raised_in.source or ""))
    return error.before[-1] if is_same_function and is_raise else None


def may_speak_of_one(text: str) -> bool:
    """Such words are common, so they count only just after a child has failed."""
    return bool(_SPEAKS_OF_A_CHILD.search(text))


def code(error: Traceback, record: Record) -> str:
    """The line that raised it, and the condition under which that ran."""
    if not error.stack.frames:
        return ""
    frame = error.stack.frames[0]
    return f"{source.condition(frame, record)} {frame.source or ''}"
