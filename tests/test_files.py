import codecs
import os
import stat
import struct
import subprocess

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


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def a_record_in(out):
    file = files.fresh_folder(out, "run") / "record.json"
    files.write_atomically(file, b"{}", private=True)
    return file


def untracked(repository):
    subprocess.run(["git", "init", "-q", repository], check=True)
    listing = ["git", "ls-files", "--others", "--exclude-standard"]
    return subprocess.check_output(listing, cwd=repository, text=True).split()


def test_a_new_results_folder_is_private_and_ignored(tmp_path, usual_umask):
    file = a_record_in(tmp_path / "out")
    assert [mode_of(each) for each in (file, *file.parents[:2])] == [0o600, 0o700, 0o700]
    assert untracked(tmp_path) == []


def test_a_folder_of_the_users_stays_as_it_is_and_its_records_are_ignored(tmp_path, usual_umask):
    tmp_path.chmod(0o755)
    (tmp_path / "train.py").touch()
    file = a_record_in(tmp_path)
    assert (mode_of(tmp_path), mode_of(file.parent)) == (0o755, 0o700)
    assert untracked(tmp_path) == ["train.py"]


def test_the_default_folder_of_an_earlier_release_becomes_ignored(tmp_path):
    (tmp_path / "torchcrash-results/old").mkdir(parents=True)
    (tmp_path / "torchcrash-results/old/record.json").touch()
    a_record_in(tmp_path / "torchcrash-results")
    assert untracked(tmp_path) == []


def test_a_default_folder_with_a_file_of_the_users_is_not_ignored_whole(tmp_path):
    (files.writable_folder(tmp_path / "torchcrash-results") / "notes.txt").touch()
    a_record_in(tmp_path / "torchcrash-results")
    assert untracked(tmp_path) == ["torchcrash-results/notes.txt"]


def test_an_ignore_file_of_the_users_is_kept(tmp_path):
    own = files.writable_folder(tmp_path / "torchcrash-results") / ".gitignore"
    own.write_text("*.log\n")
    a_record_in(own.parent)
    assert own.read_text() == "*.log\n"
    assert untracked(tmp_path) == ["torchcrash-results/.gitignore"]


def test_the_group_of_a_setgid_folder_can_read_records_and_others_cannot(tmp_path, usual_umask):
    tmp_path.chmod(0o2775)
    file = a_record_in(tmp_path / "out")
    assert [mode_of(each) for each in (file, *file.parents[:2])] == [0o640, 0o750, 0o750]


def test_a_default_acl_keeps_its_effect(tmp_path, usual_umask):
    owner, group, named_group, mask, others = 0x01, 0x04, 0x08, 0x10, 0x20
    entries = [(owner, 7, -1), (group, 0, -1), (named_group, 5, 0), (mask, 5, -1), (others, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    assert mode_of(a_record_in(tmp_path / "out")) == 0o640  # the group's bits are the ACL's mask


def test_an_output_replaces_an_empty_file_or_our_own_until_it_is_edited(tmp_path):
    out = tmp_path / "report.md"
    out.touch()
    for text in ("first", "second"):
        files.write_output(out, f"{text} <!-- {files.SEAL} -->\ntorchcrash: more".encode())
    edited = out.read_text().replace("second", "my notes")
    assert edited.startswith("my notes <!-- torchcrash:")
    out.write_text(edited)
    with pytest.raises(TorchcrashError, match=r"report\.md: .* edited since"):
        files.write_output(out, files.SEAL.encode())
    assert out.read_text() == edited


@pytest.mark.parametrize("target", ["theirs", "missing"])
def test_an_output_never_replaces_or_follows_a_link(tmp_path, target):
    (tmp_path / "theirs").write_text("kept")
    (tmp_path / "out").symlink_to(target)
    with pytest.raises(TorchcrashError, match="out: it is a link"):
        files.write_output(tmp_path / "out", files.SEAL.encode())
    assert sorted(os.listdir(tmp_path)) == ["out", "theirs"]
    assert (tmp_path / "theirs").read_text() == "kept"
