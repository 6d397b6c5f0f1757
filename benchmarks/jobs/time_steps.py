"""`time_steps.py ROUNDS FILE TOOL...` writes the seconds of steps with only each tool on."""

import json
import os
import random
import sys
import time
from pathlib import Path

from switches import make_look_due, switch_to, tools_in_a_step
from training import step

LOOKING = " looking"

rounds, file, *tools = sys.argv[1:]
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
# Where tensors land in memory counts too, and would else be the same in every run of one command.
padding = [bytes(int(2 ** random.uniform(4, 18))) for _ in range(200)]
for _ in range(5):
    step()

turns = [(switch_to(tool.removesuffix(LOOKING)), tool.endswith(LOOKING), []) for tool in tools]
for tool, (switch, *_) in zip(tools, turns, strict=True):
    switch()
    if (seen := tools_in_a_step()) != {tool.removesuffix(LOOKING)} - {"nothing"}:
        sys.exit(f"these figures are void: {seen} ran when {tool} should")

for _ in range(int(rounds)):
    for switch, looks, seconds in random.sample(turns, len(turns)):
        switch()
        step()  # Setting an attribute of a class has dropped Python's caches.
        if looks:
            make_look_due()
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
Path(file).write_text(json.dumps([seconds for *_, seconds in turns]))
