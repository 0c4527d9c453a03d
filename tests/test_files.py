import codecs
import os

import pytest

from pytest_torchcrash import files
from pytest_torchcrash.errors import TorchcrashError

TEXT = "naïve\nline\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r").encode("latin-1"),
    ],
)
def test_every_way_of_saving_text_reads_the_same(data):
    assert files.decode(data) == TEXT


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate((1 << 20) + 1)
    with pytest.raises(TorchcrashError, match="big: larger than the limit of 1 MiB"):
        files.read_text(tmp_path / "big", 1)


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TorchcrashError, match="not a regular file"):
        files.read_text(tmp_path / "pipe", 1)


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "kept").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TorchcrashError, match="kept: cannot write it: no space left"):
        files.write_atomically(tmp_path / "kept", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_fresh_folder_never_reuses_a_name(tmp_path):
    made = [files.fresh_folder(tmp_path, "run").name for _ in range(3)]
    assert made == ["run", "run-2", "run-3"]
