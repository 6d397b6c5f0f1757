"""What autonvtx adds to a no-op call of a Ray actor, outside a window.

Two drivers, one of them instrumented, each have a cluster and an actor. They take turns at short
bursts of calls, so that both meet the same load. The result is the median ratio of their times.

Usage: python benchmarks/ray_call.py [--inside]
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LOOPBACK = Path(__file__).resolve().parents[1] / "tests" / "support" / "loopback"
# Two equal processes can differ by a few percent for life, so each side has several actors.
ACTORS, BURSTS, CALLS = 4, 240, 50

DRIVER = f"""
import itertools, sys, time, ray

@ray.remote(num_cpus=0)
class Idle:
    def nothing(self):
        pass

    def is_instrumented(self):
        return hasattr(sys, "_autonvtx_stamped")

def train_step(actor):
    began = time.perf_counter()
    for _ in range({CALLS}):
        ray.get(actor.nothing.remote())
    return time.perf_counter() - began

ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=100_000_000)
actors = [Idle.remote() for _ in range({ACTORS})]
print(set(ray.get([actor.is_instrumented.remote() for actor in actors])), flush=True)
for actor, _ in zip(itertools.cycle(actors), sys.stdin):
    print(train_step(actor), flush=True)
"""


@contextlib.contextmanager
def driver(folder: str, *prefix: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [LOOPBACK, *prefix, sys.executable, "driver.py"],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if "AUTONVTX" not in name},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        if (said := answer(process)) != str({bool(prefix)}):
            sys.exit(f"the actors are not as they should be; instrumented: {said}")
        yield process
        process.communicate()


def answer(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return process.stdout.readline().strip()


def burst(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(answer(process))


def measure(inside: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "driver.py").write_text(DRIVER)
        Path(folder, "step.yaml").write_text("step: __main__:train_step")
        # One window has already passed, as it has for most of a real job.
        steps = "1-" if inside else f"1-{ACTORS}"
        run = (sys.executable, "-m", "autonvtx", "run", "--rules", "step.yaml", "--steps", steps)
        with driver(folder) as plain, driver(folder, *run, "--") as instrumented:
            ratios = []
            for turn in range(BURSTS):
                order = (plain, instrumented)[:: 1 if turn // ACTORS % 2 else -1]
                seconds = {process: burst(process) for process in order}
                ratios.append(seconds[instrumented] / seconds[plain])
    return statistics.median(ratios[5 * ACTORS :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--inside", action="store_true", help="measure inside a window instead")
    inside = parser.parse_args().inside
    where = "inside a window" if inside else "outside a window"
    print(f"no-op actor call, instrumented / plain, {where}: {measure(inside):.3f}")


if __name__ == "__main__":
    main()
