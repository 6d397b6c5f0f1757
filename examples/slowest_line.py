"""Names the slowest line outside any phase: autonvtx report RUN --format json | slowest_line.py"""

import json
import linecache
import os
import sys

lines = [line for line in json.load(sys.stdin)["lines"] if line["phase"] == "other"]
if not lines:
    sys.exit("No line was sampled outside the phases; `autonvtx doctor` tells if sampling works.")
slowest = max(lines, key=lambda line: line["share"])
file, number = slowest["file"], slowest["line"]
print(
    f"The slowest line outside any phase takes {slowest['share']:.0%} of the sampled host time:\n"
    f"{os.path.relpath(file)}:{number}: {linecache.getline(file, number).strip()}"
)
