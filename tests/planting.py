"""Plants secrets and personal details in a real job, and finds those that get out.

Each line of a corpus is a place, a tab and a form. § and ¤ are as in `secret_corpus`, and ⟦ ⟧
enclose a personal detail. All are made up, and model-written.

    python tests/planting.py planted
"""

import html
import json
import re
import shlex
import sys
import tempfile
import textwrap
import zipfile
from collections import defaultdict
from pathlib import Path

import secret_corpus
from secret_corpus import Planted

from support import bare_python, torchcrash

JOB = """\
import ctypes, json, os, pathlib
GIVEN = json.load(open("given.json"))
def never_called():
{source}
def existing(name):
    open(name, "w").close()
    return name
def inner(a, b, c, d, e, f, g, h, i, j, *rest):
    ctypes.string_at(0)
def outer(a, b, c, d, e, f, g, h, i, j, *rest):
    inner(*rest, *[None] * 10)
print(*GIVEN["output"], sep="\\n", flush=True)
if not os.path.exists("crashed"):
    existing("crashed")
    outer(*map(eval, GIVEN["local"]), *[None] * 10)
raise RuntimeError("\\n".join(GIVEN["exception"]))
"""


def cases(name):
    """Each with its place."""
    for case in secret_corpus.planted(name):
        place, text = case.text.split("\t")
        detail = re.search("⟦(.*)⟧", text)
        secret = detail[1] if detail else case.secret
        yield place, Planted(case.form, re.sub("[⟦⟧]", "", text), secret)


def published(name, folder):
    """Every report, and all that we print, of a job that has the corpus in it."""
    given = defaultdict(list)
    for place, case in cases(name):
        given[place].append(case.text)
    source = textwrap.indent("\n".join(given.pop("source")), "    ")
    (folder / "train.py").write_text(JOB.format(source=source))
    (folder / "given.json").write_text(json.dumps(given))
    command = [bare_python(folder), "train.py", *shlex.split(" ".join(given["command"]))]
    variables = dict(each.split("=", 1) for each in given["variable"])
    texts = {}
    for verdict in ("CRASH", "ERROR"):
        done = torchcrash("run", "--", *command, cwd=folder, variables=variables)
        texts[f"run ({verdict})"] = done.stderr[done.stderr.index(f"\n{verdict}  ") :]
    # Without the job's variables, as on a later day.
    for options in ([], ["--json"]):
        done = torchcrash("explain", "torchcrash-results", *options, cwd=folder)
        texts[shlex.join(["explain", *options])] = done.stdout
    for report in ("a.md", "a.html", "a.zip"):
        torchcrash("report", "torchcrash-results", "--out", report, cwd=folder, check=True)
    texts["a.md"] = (folder / "a.md").read_text()
    texts["a.html"] = html.unescape((folder / "a.html").read_text())
    with zipfile.ZipFile(folder / "a.zip") as archive:
        texts["a.zip"] = "".join(archive.read(each).decode() for each in archive.namelist())
    return texts


def leaks(name, texts):
    """The forms that got out, each with where."""
    found = {}
    for _, case in cases(name):
        is_detail = "⟦" in case.form
        where = [
            route
            for route, text in texts.items()
            if (case.secret in text if is_detail else case.is_in(text))
        ]
        if where:
            found[case.form.replace("\t", " ")] = where
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        leaked = leaks(sys.argv[1], published(sys.argv[1], Path(scratch)))
    for form, routes in leaked.items():
        print(f"{form!r}: {', '.join(routes)}")
    print(f"{len(leaked)} of {len(list(cases(sys.argv[1])))} got out")
