"""`time_steps.py ROUNDS FILE TOOL...` writes the seconds of steps with only each tool on.

With `autonvtx:look`, each timed step also looks for requests.
"""

import json
import os
import random
import statistics
import sys
import time
import timeit
from pathlib import Path

from switches import make_look_due, switch_to, tools_in_a_step
from training import step, trainer

STEP_SECONDS = 0.02
WARM_UP = 200  # autonvtx times each rule's first 200 calls, and judges a job's first steps.

rounds, file, *tools = sys.argv[1:]
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
# Where tensors land in memory counts too, and would else be the same in every run of one command.
padding = [bytes(int(2 ** random.uniform(4, 18))) for _ in range(200)]
trainer.set_batch_size(1)
timeit.timeit(step, number=WARM_UP)
trainer.set_batch_size(8)
# Our cost is so much a step, so a ratio means something only for a step of a stated length.
for _ in range(2):
    seconds = statistics.median(timeit.repeat(step, number=1, repeat=15))
    trainer.set_batch_size(max(1, round(trainer.batch_size * STEP_SECONDS / seconds)))

names = [tool.partition(":") for tool in tools]
turns = [(switch_to(tool), looks, []) for tool, _, looks in names]
for (tool, *_), (switch, *_) in zip(names, turns, strict=True):
    switch()
    if (seen := tools_in_a_step()) != {tool} - {"nothing"}:
        sys.exit(f"these figures are void: {seen} ran when {tool} should")

began, others_began = time.perf_counter(), time.process_time() - time.thread_time()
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
# The monitor of `--watch` runs beside both sides, so its share of the time is given apart.
others = time.process_time() - time.thread_time() - others_began
Path("other_threads").write_text(str(max(others, 0) / (time.perf_counter() - began)))
