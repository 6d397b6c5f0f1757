"""Synthetic jobs of several ranks with noise and planted delays, and their findings."""

import random

from tests.report.builders import BOOT, ns
from tests.report.reading import document

LENGTHS = {"data": 5, "forward": 30, None: 2, "backward": 60, "communication": 3, "optimizer": 10}


def simulate(run, extra, meet_in="backward", ranks=2, steps=10, skew=0, lengths=LENGTHS, seed=0):
    """Ranks that leave one phase together. `extra(rank, step, phase)` is the planted delay."""
    noise, now = random.Random(seed), [0] * ranks
    processes = [
        run.process(f"node{rank}", boot=BOOT + ns(rank * 777), rank=rank) for rank in range(ranks)
    ]
    for step in range(1, steps + 1):
        begin = now
        for phase, length in lengths.items():
            ends = [
                now[rank] + length * noise.uniform(0.8, 1.3) + extra(rank, step, phase)
                for rank in range(ranks)
            ]
            ends = [max(ends)] * ranks if phase == meet_in else ends
            for rank, process in enumerate(processes):
                if phase:
                    process.range(phase, phase, now[rank] + rank * skew, ends[rank] + rank * skew)
            now = ends
        for rank, process in enumerate(processes):
            process.step(step, begin[rank] + rank * skew, now[rank] + rank * skew)
    return document(run.write())["findings"]


def slow(phase, ranks=(1,), steps=None, by=300):
    return lambda r, s, p: by * (p == phase and r in ranks and (steps is None or s in steps))


def gist(findings):
    return [(finding["kind"], finding["phase"], finding["ranks"]) for finding in findings]
