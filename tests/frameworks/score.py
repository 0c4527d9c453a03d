"""Run each job of jobs/ under torchcrash, and compare the answer with jobs/truth.toml.

scripts/test-frameworks runs this: score.py ENVIRONMENT [JOB | JOB:CASE]...
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import offline

from pytest_torchcrash.record import store

JOBS = Path(__file__).resolve().parent / "jobs"
RESULTS = JOBS.parents[2] / "torchcrash-results/frameworks"
TORCHCRASH = str(Path(sys.executable).with_name("torchcrash"))
STALL, TIMEOUT = 10, 600  # seconds. A healthy job's quiet steps take longer than STALL.
CASES = ("healthy", "crash", "exception", "hang")
TRUTH = msgspec.toml.decode((JOBS / "truth.toml").read_bytes())


def is_in_doubt(job, case):
    return case == "hang" and "timeout" in job


def run(environment, job, case, folder):
    """Return the job's exit status. What it prints goes into `folder`, beside its record."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    timeout = job["timeout"] if is_in_doubt(job, case) else TIMEOUT
    limits = ["--stall", str(STALL), "--timeout", str(timeout)]
    command = [TORCHCRASH, "run", "--out", folder, *limits, "--", *shlex.split(job["command"])]
    with tempfile.TemporaryDirectory() as scratch, (folder / "printed.txt").open("w") as printed:
        variables = {
            "PATH": f"{environment}/bin:{os.environ['PATH']}",
            "HOME": scratch,
            "TMPDIR": scratch,
            "OMP_NUM_THREADS": "1",
            "CASE": case,
        }
        return subprocess.call(
            command,
            cwd=JOBS,
            env=os.environ | offline.VARIABLES | job.get("variables", {}) | variables,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
        )


def explain(folder, *options):
    command = [TORCHCRASH, "explain", folder, *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def users_lines(answer):
    """The lines of jobs/ that are on the blamed stack, innermost first."""
    lines = []
    for frame in answer["python"]:
        path = JOBS / frame["file"]
        if path.parent == JOBS and path.is_file():
            lines.append(path.read_text().splitlines()[frame["line"] - 1].strip())
    return lines


def misses_of_healthy(status, folder):
    misses = []
    if status != 0:
        misses.append(f"it ended with {status}")
    if "torchcrash" in (folder / "printed.txt").read_text().replace(str(JOBS.parents[2]), ""):
        misses.append("torchcrash printed something")
    return misses


def misses_of_faulty(job, case, folder):
    records = store.find(folder)
    if not records:
        return ["there is no record"]
    answer = json.loads(explain(folder, "--json"))
    answer["line"] = next(iter(users_lines(answer)), None)
    expected = {"signal": None, "rank": None} | TRUTH["case"][case] | job["blamed"]
    expected |= job.get(case, {})
    misses = [f"{key} is {answer[key]}" for key in expected if answer[key] != expected[key]]
    headline = " ".join(explain(folder).partition("\n\n")[0].split())
    if job["name"] not in headline:
        misses.append(f"it is not called {job['name']}")
    stop = store.load(records[0]).stop
    if stop and stop.reason == "timeout" and not is_in_doubt(job, case):
        misses.append("only the timeout ended it")
    return misses


def select(words):
    every = [(name, case) for name in TRUTH["job"] for case in CASES]
    chosen = []
    for word in words:
        found = [(name, case) for name, case in every if word in (name, f"{name}:{case}")]
        if not found:
            names, cases = ", ".join(TRUTH["job"]), ", ".join(CASES)
            sys.exit(f"{word} is no JOB or JOB:CASE. The jobs are {names}. The cases are {cases}.")
        chosen += found
    return chosen or every


def main(environment, *words):
    chosen = select(words)
    offline.require_only_loopback()
    (ray,) = Path(environment).resolve().glob("lib/python3.11/site-packages/ray")
    offline.switch_off_metadata_requests(ray)
    right = 0
    for name, case in chosen:
        job, folder, began = TRUTH["job"][name], RESULTS / f"{name}-{case}", time.monotonic()
        status = run(environment, job, case, folder)
        seconds = time.monotonic() - began
        if case == "healthy":
            misses = misses_of_healthy(status, folder)
        else:
            misses = misses_of_faulty(job, case, folder)
        right += not misses
        verdict = "WRONG" if misses else "right"
        print(f"{name:11}{case:10}{seconds:4.0f} s  {verdict}  {'; '.join(misses)}", flush=True)
    print(f"{right} of {len(chosen)} right. The records are in {RESULTS}.")
    return right != len(chosen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
