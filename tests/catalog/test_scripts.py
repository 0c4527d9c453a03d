import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.catalog import scripts
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record.model import Target

from support import script, write

TABLE = """
    gpus = 1
    expect = [
      { when = { torch = "<2.13" }, outcome = "crash", signal = "SIGSEGV", frame = "~Node" },
      { when = { openmp = "llvm", python = ">=3.14" }, outcome = ["hang", "error"] },
    ]
"""


@pytest.mark.parametrize(
    ("target", "outcomes"),
    [
        (Target(torch="2.12.1+cu130"), ("crash",)),
        (Target(torch="2.13.0.dev20260501"), ("pass",)),
        (Target(torch="2.13.0a0+git1a2b3c"), ("pass",)),
        (Target(torch="2.13.0", openmp="llvm", python="3.14.0rc1"), ("hang", "error")),
        (Target(torch="2.13.0", openmp="gnu", python="3.14.0"), ("pass",)),
    ],
)
def test_the_first_row_that_holds_applies(tmp_path, target, outcomes):
    settings = scripts.load(script(tmp_path / "a.py", TABLE)).settings
    assert settings.expectation(target).outcomes == outcomes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_header_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = script(tmp_path / "a.py", TABLE)
    clean = scripts.load(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert scripts.is_script(path)
    assert scripts.load(path) == clean


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            'expect = [{ outcome = "crash", singal = "SIGSEGV" }]',
            'unknown key "singal" in [tool.torchcrash] expect[0]. Did you mean "signal"?',
        ),
        ('expect = [{ outcome = "crash", frame = "(" }]', 'bad regular expression for "frame"'),
        ('expect = [{ outcome = "unknown" }]', 'unknown outcome "unknown"'),
        ('expect = [{ outcome = "crsh" }]', 'Did you mean "crash"?'),
        ('expect = [{ outcome = "crash", signal = "segv" }]', 'Did you mean "SIGSEGV"?'),
        ('expect = [{ outcome = "pass", signal = "SIGBUS" }]', 'needs the outcome "crash"'),
        ('expect = [{ signal = "SIGBUS" }]', "missing required field `outcome`"),
        ('expect = [{ outcome = "pass", when = { torch = "2.6" } }]', "not a range of torch"),
        ('gpus = "two"', "expected `int`, got `string` in [tool.torchcrash] gpus"),
        ("timeout = inf", "finite"),
        ("gpus = = 1", "not valid TOML: Invalid value (at line 4, column 10)"),
    ],
)
def test_a_bad_header_names_the_file_and_the_cause(tmp_path, table, message):
    path = script(tmp_path / "mine.py", table)
    with pytest.raises(TorchcrashError, match=re.escape(message)) as raised:
        scripts.load(path)
    assert str(raised.value).startswith(f"{path}: ")


def test_a_header_that_is_not_closed_is_collected_and_refused(tmp_path):
    path = write(tmp_path / "a.py", "# /// script\n# [tool.torchcrash]\nimport torch\n")
    assert scripts.is_script(path)
    with pytest.raises(TorchcrashError, match="the header breaks off at line 3"):
        scripts.load(path)


@pytest.mark.parametrize(
    "text",
    [
        '# /// script\n# dependencies = ["torch"]\n# ///\n',
        'EXAMPLE = """\n# /// script\n# [tool.torchcrash]\n# ///\n"""\n',
        "# The [tool.torchcrash] table is described in the docs.\n",
    ],
)
def test_a_file_without_the_table_is_no_script(tmp_path, text):
    assert not scripts.is_script(write(tmp_path / "a.py", text))


def test_a_plain_pep_723_header_loads_where_the_table_is_not_needed(tmp_path):
    path = write(tmp_path / "a.py", '# /// script\n# dependencies = ["numpy"]\n# ///\n')
    assert list(map(str, scripts.load(path, needs_table=False).dependencies)) == ["numpy"]


@given(st.data())
def test_a_damaged_header_loads_or_gets_our_error(tmp_path_factory, data):
    path = script(tmp_path_factory.getbasetemp() / "damaged.py", TABLE)
    text = path.read_bytes()
    at = data.draw(st.integers(0, len(text)))
    path.write_bytes(text[:at] + data.draw(st.binary(max_size=3)) + text[at + 2 :])
    try:
        answer = str(scripts.load(path).path)
    except TorchcrashError as error:
        answer = str(error)
    assert answer.startswith(str(path))
