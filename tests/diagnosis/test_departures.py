"""A rank's stray collective makes one rank abort about sizes. The histories say who strayed."""

import pytest

from pytest_torchcrash.diagnosis import diagnose

from support import ROOT, capture

REPRO = ROOT / "repros/collective-desync/repro_one_rank_validates.py"


@pytest.mark.parametrize(("sizes", "aborting"), [((64, 2), 1), ((2, 64), 0)])
def test_the_rank_with_the_stray_call_is_blamed_whichever_rank_aborts(tmp_path, sizes, aborting):
    source = REPRO.read_text().replace("zeros(64)", "ones({})").replace("zeros(2)", "ones({})")
    for size in sizes:
        source = source.replace("ones({})", f"ones({size})", 1)
    record = capture(tmp_path, source)
    assert [each.rank for each in record.processes if each.faulted] == [aborting]
    found = diagnose(record)
    assert (found.outcome, found.mode.id, found.failure.rank) == ("crash", "collective-desync", 0)
    assert (found.failure.python.frames[0].function, found.chain.rank_basis) == (
        "validate",
        "observed",
    )
    assert [side.ranks for side in found.chain.sides] == [(0,), (1,)]
