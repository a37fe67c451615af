"""The folder is bounded and private, and whatever is wrong with it is a miss."""

import errno
import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fuser import disk
from fuser.cli import main
from fuser.disk import folder as entries

A, B = (hashlib.sha256(x).hexdigest() for x in (b"a", b"b"))


def path_of(key, folder):
    (path,) = folder.glob(f"*/{key}")
    return path


def test_the_default_is_the_platforms_folder_and_empty_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSER_CACHE_DIR")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert entries.location().is_relative_to(tmp_path)
    assert entries.location().parent.name == "fuser"

    monkeypatch.setenv("FUSER_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    disk.keep(A, 1)
    assert disk.fetch(A) is None and not list(tmp_path.iterdir())


def test_no_one_else_may_read_or_write(folder):
    usual = os.umask(0)
    try:
        disk.keep(A, "kept")
    finally:
        os.umask(usual)
    assert disk.fetch(A) == "kept"
    assert not any(x.stat().st_mode & 0o077 for x in (folder.parent, *folder.parent.rglob("*")))


@pytest.mark.parametrize("fault", ["open folder", "open file", "other owner", "link"])
def test_what_another_user_could_have_written_is_not_read(fault, folder, monkeypatch):
    disk.keep(A, "kept")
    if fault == "other owner":
        user = os.geteuid() + 1
        folder.rename(folder.with_name(f"programs-{user}"))
        monkeypatch.setattr(os, "geteuid", lambda: user)
    elif fault == "link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    else:
        (folder if fault == "open folder" else path_of(A, folder)).chmod(0o777)
    assert disk.fetch(A) is None
    disk.keep(B, "new")
    assert bool(list(folder.parent.rglob(B))) == (fault == "open file")


def test_any_damage_is_a_miss_that_the_next_write_mends(folder):
    disk.keep(A, "kept"), disk.keep(B, "other")
    path = path_of(A, folder)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([x ^ 1]) + whole[at + 1 :] for at, x in enumerate(whole)]
    cut = [whole[:at] for at in range(len(whole))]
    for data in (*flipped, *cut, whole + b"\0", path_of(B, folder).read_bytes()):
        path.write_bytes(data)
        assert disk.fetch(A) is None
    path.unlink()
    os.mkfifo(path, 0o600)
    assert disk.fetch(A) is None
    disk.keep(A, "kept")
    assert disk.fetch(A) == "kept"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_keeps_nothing_and_still_serves(code, folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    disk.keep(A, "kept")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    disk.keep(B, "lost")
    assert (disk.fetch(A), disk.fetch(B)) == ("kept", None)
    assert len(entries.files(folder)) == 1


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setattr(entries, "MAX_BYTES", entries.SHELVES * 3 * 4096)
    keys = [f"{at:064x}" for at in range(4)]  # all on one shelf
    for at, key in enumerate(keys[:3]):
        disk.keep(key, at)
        os.utime(path_of(key, folder), (10 + at, 10 + at))
    left_by_a_kill = path_of(keys[0], folder).with_name(f"{A}.0123.part")
    left_by_a_kill.touch()
    os.utime(left_by_a_kill, (1, 1))
    disk.fetch(keys[0])
    disk.keep(keys[3], 3)
    disk.keep(f"{9:064x}", os.urandom(4 * 4096))  # too large to keep at all
    assert [*map(disk.fetch, keys)] == [0, None, 2, 3]
    assert len(entries.files(folder)) == 3


WRITER = """
import contextlib, itertools, sys, types
folder = types.ModuleType("folder")
exec(open(sys.argv[1]).read(), vars(folder))  # alone, it starts much sooner than fuser
folder.SHELVES, folder.MAX_BYTES = 1, 1 << 20
for turn in itertools.count():
    key = f"{turn % 7:064x}"
    with contextlib.suppress(FileNotFoundError, TimeoutError):  # the others overtook it
        folder.write(key, key.encode() * 3000)
    assert folder.read(key) in (None, key.encode() * 3000)
    if turn == 30:
        print(flush=True)
"""


def test_processes_that_share_a_full_folder_and_are_killed_leave_it_whole(folder, monkeypatch):
    monkeypatch.setattr(entries, "SHELVES", 1)
    monkeypatch.setattr(entries, "MAX_BYTES", 1 << 20)
    command = [sys.executable, "-c", WRITER, entries.__file__]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(x.stdout.readline() for x in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert {x.returncode for x in writers} == {-signal.SIGKILL}
    for key in (f"{at:064x}" for at in range(7)):
        assert entries.read(key) in (None, key.encode() * 3000)
        entries.write(key, key.encode() * 3000)  # no lock is still held
    assert 0 < sum(x.nbytes for x in entries.files(folder)) <= 1 << 20


def test_the_command_tells_and_clears_only_what_is_fusers(folder, capsys, monkeypatch):
    def run(*arguments):
        return main(["cache", *arguments]), "".join(capsys.readouterr())

    assert run("clear") == (0, f"{folder}: removed 0 entries, 0.0 MiB\n")
    disk.keep(A, 1), disk.keep(B, 2)
    others = [folder.parent / A, path_of(A, folder).with_name("notes.txt")]
    for path in others:
        path.touch()
    assert run() == (0, f"{folder}: 2 entries, 0.0 MiB of at most 512 MiB\n")
    assert "removed 2 entries" in run("clear")[1]
    assert disk.fetch(A) is None and all(map(Path.exists, others))

    folder.chmod(0o777)
    status, text = run()
    assert status == 1 and "may be written by others" in text
    monkeypatch.setenv("FUSER_CACHE_DIR", "")
    assert "is off" in run()[1]
