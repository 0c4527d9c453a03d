"""Fail unless each mode's repro ran and was diagnosed as that mode: a skip is green too."""

import json
import sys
from pathlib import Path

results = json.loads(Path(sys.argv[1]).read_text())["scripts"]
seen = {result.get("mode") for result in results if result["status"] == "passed"}
expected = {path.parent.name for path in Path("repros").glob("*/repro.py")}
if missing := expected - seen:
    sys.exit(f"No script failed as: {', '.join(sorted(missing))}")
print(f"All {len(expected)} modes occurred.")
