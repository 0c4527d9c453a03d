import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchcrash.record.model import LocalValue
from pytest_torchcrash.redaction import variables
from pytest_torchcrash.redaction.variables import Detail


def shown(value, is_file=False, detail=Detail.PUBLIC):
    variable = variables.shown(LocalValue("f", 1, "x", value, is_file), detail)
    return variable and variable.value


@pytest.mark.parametrize(
    "value",
    [4181, -999_999, 2_500_000, 2**31 - 1, -(2**63), 123456.0, 1e-05, 1e30, True, float("nan")],
)
def test_short_round_and_limit_numbers_stay(value):
    assert shown(repr(value)) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (5550173, "<7 digits>"),
        (-19840229, "-<8 digits>"),
        (51.5033635, "51.50"),
        (4111111111111111.0, "4.111e+15"),
    ],
)
def test_a_long_number_keeps_only_its_size(value, expected):
    assert shown(repr(value)) == expected == shown(expected)
    assert shown(repr(value), detail=Detail.NO_TEXT) == repr(value)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/scans/Roe_Jane.dcm", "'….dcm'"),
        ("it's/model.safetensors", "'….safetensors'"),
        ("jane.austen", "'…'"),
        ("scan.1972", "'…'"),
        ("a.b/c", "'…'"),
    ],
)
def test_a_file_keeps_only_its_suffix(path, expected):
    assert shown(repr(path), is_file=True) == expected == shown(expected, is_file=True)


@given(st.text())
def test_text_is_shown_only_on_request(text):
    assert [shown(repr(text), detail=each) for each in Detail] == [None, None, None, repr(text)]


@given(st.floats() | st.integers())
def test_every_number_is_shown_in_some_form_that_a_second_report_keeps(number):
    once = shown(repr(number))
    assert once
    assert shown(once) == once
