"""Makes seeded random calls on the files under the current folder, and prints each result."""

import errno
import os
import random
import stat
import sys

TOP = os.getcwd()
NAMES = ["a", "b", "c", "d", "link"]
chance = random.Random(int(sys.argv[1]))


def path():
    relative = "/".join(chance.choices(NAMES, k=chance.choice([1, 1, 1, 2, 2, 3])))
    return chance.choice([relative, relative, f"{TOP}/{relative}", f"{TOP}/d/../{relative}"])


def write(name, mode):
    with open(name, mode) as file:
        file.write(str(chance.random()))


def read(name):
    with open(name) as file:
        return file.read()


def describe(name, follow):
    status = os.stat(name, follow_symlinks=follow)
    return stat.filemode(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


def from_descriptor(folder, name):
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        os.mkdir(name, dir_fd=descriptor)
        return sorted(os.listdir(descriptor)), sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def from_within(folder, name):
    os.chdir(folder)
    try:
        write(name, "a")
        return os.path.relpath(os.getcwd(), TOP), read(f"../{os.path.basename(os.getcwd())}/{name}")
    finally:
        os.chdir(TOP)


CALLS = {
    "write": lambda: write(path(), chance.choice(["w", "a", "x", "r+"])),
    "read": lambda: read(path()),
    "stat": lambda: describe(path(), chance.random() < 0.5),
    "list": lambda: sorted((each.name, each.is_symlink()) for each in os.scandir(path())),
    "mkdir": lambda: os.mkdir(path()),
    "rmdir": lambda: os.rmdir(path()),
    "unlink": lambda: os.unlink(path()),
    "rename": lambda: os.rename(path(), path()),
    "link": lambda: os.link(os.path.realpath(path()), path()),
    "symlink": lambda: os.symlink(chance.choice(NAMES), path()),
    "readlink": lambda: os.readlink(path()),
    "truncate": lambda: os.truncate(path(), chance.choice([0, 3])),
    "chmod": lambda: os.path.isfile(name := path()) and os.chmod(name, 0o700),
    "descriptor": lambda: from_descriptor(path(), chance.choice(NAMES)),
    "within": lambda: from_within(path(), chance.choice(NAMES)),
}

for _ in range(400):
    name = chance.choice(list(CALLS))
    try:
        print(name, CALLS[name]())
    except OSError as error:
        # Where two things are wrong with a call, the kernel's choice of error is not specified.
        print(name, "fails" if name in ("rename", "link") else errno.errorcode[error.errno])
print(sorted((each[len(TOP) :], sorted(files)) for each, _, files in os.walk(TOP)))
