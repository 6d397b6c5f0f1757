"""Four steps that make every kind of call. Prints what they all returned."""

import asyncio
import json
import time

import ray
from start import start_ray


@ray.remote
def task(step):
    return step


@ray.remote
def task_without_arguments():
    return "none"


@ray.remote
def generating_task(step):
    yield from (item for item in range(step))


@ray.remote
def named_task(step):
    return -step


@ray.remote
def failing_task():
    raise KeyError("meant")


@ray.remote(num_cpus=0)
class Plain:
    def __init__(self):
        self.seen = []

    def arguments(self, *args, **kwargs):
        return args, kwargs

    def nothing(self):
        return "nothing"

    @staticmethod
    def static():
        return "static"

    def generate(self):
        yield "a"
        yield "b"

    def named(self, step):
        return step

    def fail(self):
        raise ValueError("meant")

    def relay(self, other, step):
        return ray.get(other.inner.remote(step))


@ray.remote(num_cpus=0)
class Async:
    async def wait(self, step):
        await asyncio.sleep(0.05)
        return step

    def blocking(self):
        return "blocking"

    async def stream(self, step):
        for item in range(2):
            await asyncio.sleep(0.02)
            yield step, item


@ray.remote(num_cpus=0, max_concurrency=3)
class Threaded:
    def work(self, step):
        time.sleep(0.02)
        return step

    def inner(self, step):
        return step * 10


@ray.remote(num_cpus=0)
class Behind:
    """The driver never waits for it, and is steps ahead."""

    def __init__(self):
        self.seen = []

    def append(self, item):
        time.sleep(0.3)
        self.seen.append(item)

    def all(self):
        return self.seen


def error_of(reference):
    try:
        ray.get(reference)
    except Exception as error:
        return type(error).__name__


def train_step(step):
    behind.append.remote((step, "a"))
    behind.append.remote((step, "b"))
    return [
        ray.get([task.remote(step), named_task.remote(step=step)]),
        ray.get(task_without_arguments.remote()),
        ray.get(list(generating_task.remote(step))),
        ray.get(plain.arguments.remote(ray.put(step), b"x", key=step)),
        ray.get([plain.arguments.remote(), plain.arguments.remote(key=step)]),
        ray.get([plain.nothing.remote(), plain.static.remote(), plain.named.remote(step)]),
        ray.get(list(plain.generate.remote())),
        ray.get(plain.relay.remote(threaded, step)),
        ray.get([waiter.wait.remote(step), waiter.wait.remote(step), waiter.blocking.remote()]),
        ray.get(list(waiter.stream.remote(step))),
        ray.get([threaded.work.remote(step) for _ in range(3)]),
        error_of(plain.fail.remote()),
        error_of(plain.named.remote(failing_task.remote())),
    ]


start_ray()
plain = Plain.options(runtime_env={"env_vars": {"PYTHONPATH": "/nowhere", "RANK": "1"}}).remote()
waiter, threaded, behind = Async.remote(), Threaded.remote(), Behind.remote()
results = [train_step(step) for step in range(1, 5)]
print("RESULT", json.dumps([results, ray.get(behind.all.remote())], default=repr))
