import json

import jsonschema
import pytest

from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record import store

from support import NULL_READ, ROOT, capture

SCHEMA = ROOT / "docs/record.schema.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    capture(folder, NULL_READ)
    return folder / "record.json"


def test_the_published_schema_is_current():
    assert SCHEMA.read_text() == store.schema(), "run scripts/generate"


def test_a_real_record_fits_the_published_schema(saved):
    record, schema = json.loads(saved.read_text()), json.loads(SCHEMA.read_text())
    jsonschema.validate(record, schema)
    record["processes"][0]["role"] = "bystander"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(record, schema)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_again_on_windows_reads_the_same(saved, tmp_path, encoding):
    (tmp_path / "record.json").write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert store.load(tmp_path) == store.load(saved)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "the record is truncated"),
        (lambda text: "", "the file is empty"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace('"role": "main"', '"role": 3'), r"processes\[0\].role"),
        (lambda text: '{"version": 1}', "lists no processes"),
        (lambda text: "[1]", "not a valid torchcrash record"),
        (lambda text: '{"version": 1, "x":' + "[" * 100_000, "the record is"),
    ],
)
def test_a_damaged_record_is_refused_with_the_file_and_the_cause(saved, tmp_path, damage, cause):
    (tmp_path / "record.json").write_text(damage(saved.read_text()))
    with pytest.raises(TorchcrashError, match=f"record.json: .*{cause}"):
        store.load(tmp_path)
