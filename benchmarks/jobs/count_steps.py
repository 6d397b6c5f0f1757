"""`count_steps.py STEPS`, under callgrind, has it count that many steps after three of warm-up."""

import os
import sys

from training import step


def count(state):
    if os.system(f"callgrind_control --instr={state} {os.getpid()}"):
        sys.exit("callgrind_control failed")


for _ in range(3):
    step()
count("on")
for _ in range(int(sys.argv[1])):
    step()
count("off")
