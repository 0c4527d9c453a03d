"""How one mode is chosen among several that match, and what its advice says."""

import pytest

from pytest_torchcrash.catalog import modes
from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.diagnosis.modes import rules
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.logs import reading

from support import write

RECORD = reading.read([b"RuntimeError: shard {7} of /data/a.tar is stale\n"])


def mode(folder, name, keys="", rule=""):
    about = f'title = "t"\nsymptom = "s"\ncause = "c"\nfix = "f"\n{keys}\n'
    write(folder / name / "mode.toml", f"{about}[[rule]]\noutcome = 'error'\n{rule}\n")
    return modes.load(folder / name)


def names(*known):
    diagnosis = diagnose(RECORD, known)
    return diagnosis.mode and diagnosis.mode.id, [each.mode.id for each in diagnosis.candidates]


def test_a_mode_takes_the_place_of_one_that_it_supersedes(tmp_path):
    wide = mode(tmp_path, "wide", rule='confidence = "certain"')
    assert names(wide, mode(tmp_path, "narrow", 'supersedes = ["wide"]')) == ("narrow", ["narrow"])


def test_a_suspicion_supersedes_only_a_suspicion(tmp_path):
    narrow = mode(tmp_path, "narrow", 'supersedes = ["wide"]', 'confidence = "suspected"')
    assert names(mode(tmp_path, "wide"), narrow) == ("wide", ["wide", "narrow"])


def test_the_commoner_leads_however_long_the_others_rule_is(tmp_path):
    rare = mode(tmp_path, "rare", 'frequency = "rare"', "error = ['shard', 'stale']")
    assert names(rare, mode(tmp_path, "usual"))[0] == "usual"


def test_two_of_a_projects_modes_that_tie_are_both_shown_and_neither_is_chosen(tmp_path):
    longer = mode(tmp_path, "longer", rule="error = ['shard', 'stale']")
    assert names(mode(tmp_path, "shorter"), longer) == (None, ["shorter", "longer"])


def test_modes_that_supersede_each_other_are_refused(tmp_path):
    pair = mode(tmp_path, "a", 'supersedes = ["b"]'), mode(tmp_path, "b", 'supersedes = ["a"]')
    with pytest.raises(TorchcrashError, match="leads in a circle"):
        rules.check(pair)


def test_advice_quotes_what_its_pattern_found_as_plain_text(tmp_path):
    rule = (
        r"error = 'shard (?P<shard>\S+) of (?P<file>\S+)'" + '\nadvice = "Fetch {shard} in {file}."'
    )
    (found,) = diagnose(RECORD, [mode(tmp_path, "stale", rule=rule)]).candidates
    assert found.advice == "Fetch {7} in /data/a.tar."


def test_a_rule_may_lay_the_fault_elsewhere_than_its_mode(tmp_path):
    own = mode(tmp_path, "stale", 'fault = "code"\nretry = "no"', 'fault = "hardware"')
    assert diagnose(RECORD, [own]).whose == ("hardware", "no")
