"""Reduce each project in projects/, and check the result in an empty folder.

    python benchmarks/reduce/run_projects.py [--python PATH] [--uncontained] [NAME...]

A result holds if the project is unchanged, and the script crashes with the project's signature in
a folder that has only the files which its comments name.
"""

import argparse
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.record import store
from pytest_torchcrash.reduce.draft import count_lines

PROJECTS = Path(__file__).with_name("projects")
TORCHCRASH = str(Path(sys.executable).with_name("torchcrash"))
OPTIONS = ["--config", "config.json", "--steps", "40"]
STARTS = {
    "forward": ["-m", "spectra.train"],
    "backward": ["train.py"],
    "worker": ["-m", "speech"],
    "rank": ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"],
    "extension": ["-m", "boxes.evaluate"],
    "checkpoint": ["-m", "resume.train"],
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def signature(command, folder):
    with tempfile.TemporaryDirectory() as records:
        run = [TORCHCRASH, "run", "--out", records, "--", *command]
        subprocess.run(run, cwd=folder, capture_output=True)
        found = diagnose(store.load(store.find(Path(records))[0])).signature
    return found and found.removesuffix(" < ??")  # a stack through MKL breaks off by chance


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name, python, options, scratch):
    project = shutil.copytree(PROJECTS / name, scratch / "project")
    if (project / "build.py").exists():
        subprocess.run([python, "build.py"], cwd=project, check=True)
    command, out = [python, *STARTS[name], *OPTIONS], scratch / "out/repro.py"
    before, began, used = contents(project), time.monotonic(), processor_seconds()
    reduce = [TORCHCRASH, "reduce", *options, "--out", out, "--", *command]
    said = subprocess.run(reduce, cwd=project, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds, used = time.monotonic() - began, processor_seconds() - used
    is_unchanged = contents(project) == before

    record, text = Path(re.search(r"^Record +(.*)", said, re.MULTILINE)[1]), out.read_text()
    needs = " ".join(re.findall(r"^# Needs (.*)", text, re.MULTILINE))
    empty = scratch / "empty"
    empty.mkdir()
    shutil.copy(out, empty)
    for path in record.rglob("*"):
        if path.is_file() and str(relative := path.relative_to(record)) in needs:
            (empty / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, empty / relative)
    found, wanted = signature([python, out.name], empty), signature(command, project)
    holds = is_unchanged and found == wanted and store.load(record).script.text == text
    lines = sum(count_lines(path.read_text()) for path in project.rglob("*.py"))
    print(f"{text}\nproject: {wanted}\nscript:  {found}")
    print(
        f"{name}: {'holds' if holds else 'FAILS'}, {lines} lines to {count_lines(text)},"
        f" {seconds:.0f} s, {used:.0f} s of CPU in waited-for processes\n",
        flush=True,
    )
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STARTS))
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--uncontained", action="store_true")
    arguments = parser.parse_args()
    options = ["--uncontained"] if arguments.uncontained else []
    results = []
    for name in arguments.names or STARTS:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(measure(name, arguments.python, options, Path(scratch)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
