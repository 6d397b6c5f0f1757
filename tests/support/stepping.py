"""A job with no torch whose steps a test can slow, end or hold."""

import shlex

RULES = """
domain: app
rules:
  - {target: "__main__:work", category: forward}
step:
  target: __main__:train_step
"""
# Usage: train.py STEPS SECONDS [STEP=CODE ...]. CODE runs inside that step; for step 0, before any.
SCRIPT = """
import os, signal, sys, time

def work():
    time.sleep(float(sys.argv[2]))

def train_step(code):
    work()
    exec(code, globals())

codes = dict(word.split("=", 1) for word in sys.argv[3:])
exec(codes.get("0", ""))
for number in range(1, int(sys.argv[1]) + 1):
    if os.path.exists("enough"):
        break
    train_step(codes.get(str(number), ""))
os.write(1, b"done\\n")
"""
WITH_RULES = ("--rules", "rules.yaml")


def write_stepping_job(job):
    job.write("rules.yaml", RULES)
    job.write("train.py", SCRIPT)
    return job


def train(steps, seconds=0, *codes):
    return ["python", "train.py", str(steps), str(seconds), *codes]


def as_ranks(*commands):
    """One command that runs these side by side, as ranks 0, 1 and so on."""
    started = (f"RANK={rank} {shlex.join(command)} &" for rank, command in enumerate(commands))
    return ["sh", "-c", f"{' '.join(started)} wait"]
