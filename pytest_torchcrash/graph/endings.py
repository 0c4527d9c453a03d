"""Which child's failure made a process end. A failure that its parent got over is no cause."""

import re

from pytest_torchcrash.graph import child_reports, printed
from pytest_torchcrash.graph.events import Events
from pytest_torchcrash.graph.failure import Failure, called_exit, end_time
from pytest_torchcrash.graph.family import is_from_multiprocessing, is_python, is_rank
from pytest_torchcrash.knowledge import launchers, lost_peers
from pytest_torchcrash.record.exceptions import Traceback
from pytest_torchcrash.record.model import Process

_PROMPT_SECONDS = 1.5  # from a child's end to its parent's answer, where that says nothing of it
_EXIT_SECONDS = 5.0  # the same where the answer is an exit, and torch has to be unloaded
_SHUTDOWN_SECONDS = 120.0  # launchers and pools give their other processes time to end
_TEAM_SECONDS = 5.0  # between the starts of children that share one piece of work


def causes(failure: Failure, events: Events) -> list[Failure]:
    process, children = failure.process, _children(failure, events)
    if failure.kind == "fault":
        return []
    failed = [
        found
        for child in children
        if (found := events.failure(child))
        and end_time(child) <= end_time(process) + _PROMPT_SECONDS
    ]
    if failure.kind == "killed":
        return _before_being_killed(failure, failed, events)
    if not is_python(process):
        return _of_a_shell(process, children, failed, events)
    # A tool's exit status is an answer, and its parent's exception says more about it.
    failed = [each for each in failed if each.kind != "error" or _is_a_program(each, events)]
    if error := failure.error:
        if of_its_own := _of_an_exception(failure, error, failed, events):
            return of_its_own
        caught = child_reports.reworded(error)
        return _of_an_exception(failure, caught, failed, events) if caught else []
    return _of_an_exit(failure, failed, events)


def main_program(events: Events) -> Process:
    """The last Python program that a shell ran. `| tee` or a last `echo` hides its status."""
    process = events.record.processes[0]
    while not is_python(process):
        programs = list(filter(events.family.runs_python, events.family.children(process)))
        # One that the shell has ended or left behind ran beside the job.
        waited_for = [
            each
            for each in programs
            if not events.family.ended_by(each) and (each.death or not each.left_running)
        ]
        if not waited_for:
            break
        process = max(waited_for, key=end_time)
    return process


def _children(failure: Failure, events: Events) -> list[Process]:
    """A worker that raised may have lost a child of its own, or a manager of its parent's."""
    children = events.family.children(failure.process)
    if not failure.raised_in:
        return children
    below = (each for child in children for each in events.family.children(child))
    return [each for each in (*children, *below) if each.role == "child"]


def _is_a_program(failure: Failure, events: Events) -> bool:
    process = failure.process
    if process.role != "child" or failure.error or called_exit(process):
        return True
    return not is_python(process) and bool(causes(failure, events))


def _of_an_exception(
    failure: Failure, error: Traceback, failed: list[Failure], events: Events
) -> list[Failure]:
    if not failed or error.type.endswith("TimeoutExpired"):
        return []
    if named := [each for each in failed if re.search(rf"\b{each.process.pid}\b", error.message)]:
        return _around(named[-1], failed)
    is_report = launchers.is_report(error) or launchers.was_told_to_end(error)
    is_about_its_own = lost_peers.has_lost_child(error) or lost_peers.has_waited_in_vain(error)
    if (is_report or is_about_its_own) and "CalledProcess" not in error.type:
        own = [each for each in failed if is_rank(each.process) or _is_started(each.process)]
        return _latest(failure, own, _SHUTDOWN_SECONDS)
    if child := _whose_status(failure, error, events):
        found = [each for each in failed if each.process is child]
        return found if is_report or not found else _around(found[0], failed)
    if child_reports.says_that_one_is_gone(error, events.record):
        return _latest(failure, failed, _SHUTDOWN_SECONDS)
    servers = [each for each in failed if each.process.was_listening]
    if servers and child_reports.has_lost_a_server(error):
        return _latest(failure, servers, _SHUTDOWN_SECONDS)
    if writer := _of_a_missing_file(failure, error, failed, events):
        return writer
    words = f"{error.message} {child_reports.code(error, events.record)}"
    is_of_its_output = child_reports.follows_from_output(error, events.record)
    if (
        child_reports.may_speak_of_one(words)
        or is_of_its_output
        or lost_peers.is_about_a_peer(error)
    ):
        return _latest(failure, failed, _PROMPT_SECONDS) or _joined(failure, failed, events)
    return []


def _of_a_missing_file(
    failure: Failure, error: Traceback, failed: list[Failure], events: Events
) -> list[Failure]:
    """The last child that was given the file, if that one failed. A second try may have worked."""
    children = _children(failure, events)
    given = [each for each in children if child_reports.misses_a_file_of(error, each)]
    last = max(given, key=end_time, default=None)
    return _latest(failure, [each for each in failed if each.process is last], _SHUTDOWN_SECONDS)


def _whose_status(failure: Failure, error: Traceback, events: Events) -> Process | None:
    """The last child that had the status which the exception is about, however long ago."""
    ended = _with_a_status(failure, events)
    if named := child_reports.named_statuses(error):
        ended = [each for each in ended if named & child_reports.statuses(each)]
    elif not child_reports.follows_from_a_status(error, events.record):
        return None
    return max(ended, key=end_time, default=None)


def _with_a_status(failure: Failure, events: Events) -> list[Process]:
    return [
        each
        for each in _children(failure, events)
        if child_reports.statuses(each) and end_time(each) <= failure.time + _PROMPT_SECONDS
    ]


def _of_an_exit(failure: Failure, failed: list[Failure], events: Events) -> list[Failure]:
    process = failure.process
    if ranks := [each for each in failed if is_rank(each.process)]:
        return _latest(failure, ranks, _SHUTDOWN_SECONDS)
    passed_on = [
        each for each in failed if process.exit_code in child_reports.statuses(each.process) - {1}
    ]
    if found := passed_on[-1:] or _latest(failure, failed, _PROMPT_SECONDS):
        return found
    if found := _joined(failure, failed, events):
        return found
    if child_reports.may_speak_of_one(printed.last_words(events.record) or ""):
        return _latest(failure, failed, _SHUTDOWN_SECONDS)
    if process.role == "main" and child_reports.exits_only_on_a_status(events.record):
        last = max(_with_a_status(failure, events), key=end_time, default=None)
        return [each for each in failed if each.process is last]
    if process.threads:
        return []
    # Nothing is known of how it came to exit, so a recent death is the best explanation.
    return _latest(failure, [each for each in failed if each.kind != "error"], _SHUTDOWN_SECONDS)


def _joined(failure: Failure, failed: list[Failure], events: Events) -> list[Failure]:
    """A parent that starts several children looks at them when the last has finished."""
    finished = [
        each
        for each in events.family.children(failure.process)
        if each.exit_code == 0 and is_python(each)
        if -_PROMPT_SECONDS <= failure.time - end_time(each) <= _PROMPT_SECONDS
    ]
    found = (each for each in failed if any(_are_a_team(each.process, one) for one in finished))
    return sorted(found, key=lambda each: each.time)


def _are_a_team(failed: Process, other: Process) -> bool:
    """Whether they were started together to run one program. A second try starts afterwards."""
    began, other_began = failed.started or 0, other.started or 0
    is_together = abs(began - other_began) <= _TEAM_SECONDS and other_began < end_time(failed)
    is_alike = failed.role == other.role == "child" and failed.command[:2] == other.command[:2]
    return is_together and is_alike


def _of_a_shell(
    shell: Process, children: list[Process], failed: list[Failure], events: Events
) -> list[Failure]:
    if ranks := [each for each in failed if is_rank(each.process)]:
        return ranks
    failed = sorted(failed, key=lambda each: end_time(each.process))
    programs = [each for each in children if events.family.runs_python(each)]
    last = max(programs, key=end_time, default=None)
    # `|| exit 1` hides the status, and so does a launcher that is not Python.
    worthy = [
        each
        for each in failed
        if (
            shell.exit_code in child_reports.statuses(each.process)
            and (last is None or each.kind != "error")
        )
        or each.process is last
        or (each.kind == "fault" and end_time(shell) - each.time < _PROMPT_SECONDS)
        or (shell.exit_code in child_reports.statuses(each.process) and _is_a_program(each, events))
    ]
    return [each for each in worthy if each.kind != "error" or _runs(each, events)][-1:]


def _runs(failure: Failure, events: Events) -> bool:
    return events.family.runs_python(failure.process) or bool(causes(failure, events))


def _before_being_killed(failure: Failure, failed: list[Failure], events: Events) -> list[Failure]:
    """A job may answer a child's failure by killing itself, and a whole group may be killed."""
    death = failure.process.death
    if death is None or death.oom_kill:
        return []
    if death.sender is not None and events.family.with_pid(death.sender) is None:
        return []
    grave = [each for each in failed if each.process.role != "child" or each.kind == "fault"]
    return [each for each in _latest(failure, grave, _PROMPT_SECONDS) if each.time < failure.time]


def _is_started(process: Process) -> bool:
    """Whether multiprocessing started it."""
    return is_from_multiprocessing(process) or not process.command


def _latest(failure: Failure, failed: list[Failure], seconds: float) -> list[Failure]:
    """The last to fail within so many seconds before `failure`, and those that failed with it."""
    recent = [each for each in failed if not failure.time - end_time(each.process) > seconds]
    return _around(max(recent, key=lambda each: end_time(each.process)), failed) if recent else []


def _around(last: Failure, failed: list[Failure]) -> list[Failure]:
    """The first of those that ran beside `last` may have brought the others down."""
    began, ended = last.process.started or 0, end_time(last.process)
    return sorted(
        (
            each
            for each in failed
            if each is last
            or (
                each.process.role == last.process.role
                and max(began, ended - _EXIT_SECONDS) <= end_time(each.process)
            )
        ),
        key=lambda each: each.time,
    )
