import planting
import pytest

# Nothing marks these: names, a date, and a password or a hexadecimal key with no telling name.
KNOWN_MISSES = {
    "planted": ["FTP(", "Rosalind", "Bastien"],
    "second_planted": ["Your key is", "born", "authentication failed", "InvalidAccess", "Hollis"],
}


@pytest.mark.parametrize("name", KNOWN_MISSES)
def test_what_is_planted_in_a_real_job_reaches_no_report_and_no_terminal(name, tmp_path):
    texts = planting.published(name, tmp_path)
    assert "ctypes.string_at(0)" in texts["run (CRASH)"]
    assert "RuntimeError" in texts["run (ERROR)"]
    assert "def never_called" in texts["a.md"]
    leaked = planting.leaks(name, texts)
    assert [form for form in leaked if not any(each in form for each in KNOWN_MISSES[name])] == []
