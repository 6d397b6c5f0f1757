"""Runs errands on many nodes at once, as tasks that need no resources and no autonvtx there."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Mapping
from concurrent import futures
from typing import Any

from autonvtx import variables
from autonvtx.agent.frameworks.ray import courier

# Yields the name of one of the courier's functions with its arguments, and is sent the result.
Trip = Generator[tuple[Any, ...], Any, None]


def run_trips(
    trips: Mapping[str, Trip], patience: float, stop: threading.Event | None = None
) -> dict[str, str]:
    """`trips` are by node id. Returns why each that failed did."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.cloudpickle.register_pickle_by_value(courier)
    environment = {"env_vars": {variables.DISABLE: "1"}}
    task = ray.remote(num_cpus=0, runtime_env=environment)(courier.run)
    away: dict[futures.Future[Any], str] = {}
    failures: dict[str, str] = {}

    def go_on(node: str, answer: futures.Future[Any] | None) -> None:
        try:
            if not ray.is_initialized():  # A task would start a new cluster.
                raise ConnectionError("the job has left Ray")
            errand = trips[node].send(answer.result() if answer else None)
            there = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
            # Not ray.get, which would show among the job's ranges.
            away[there.remote(*errand).future()] = node
        except StopIteration:
            pass
        except Exception as error:
            lines = str(error).strip().splitlines()
            failures[node] = f"{type(error).__name__}: {lines[-1][:200] if lines else ''}"

    for node in trips:
        go_on(node, None)
    heard = time.monotonic()
    while away and time.monotonic() - heard < patience and not (stop and stop.is_set()):
        for answer in futures.wait(away, 0.2, futures.FIRST_COMPLETED).done:
            go_on(away.pop(answer), answer)
            heard = time.monotonic()
    return failures | dict.fromkeys(away.values(), f"no answer in {patience:.0f} s")
