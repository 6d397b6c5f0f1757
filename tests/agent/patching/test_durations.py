"""Ranges cover the time that is really spent, whatever kind of function spends it."""

import itertools

import pytest

from tests.support.jobs import AUTONVTX, PYTHON, Job, names_in
from tests.support.programs import both_ways

LIBRARY = """
    import asyncio, contextlib, functools, time, types
    NAP = 0.02

    async def fetch(naps=1):
        await asyncio.sleep(NAP * naps)
        return naps

    def passing(function):
        @functools.wraps(function)
        def inner(*args): return function(*args)
        return inner

    @passing
    async def decorated(): await asyncio.sleep(NAP)

    def batches(log):
        try:
            while True:
                time.sleep(NAP)
                try:
                    sent = yield len(log)
                except KeyError as error:
                    sent = repr(error)
                log.append(sent)
                if sent == "stop":
                    return "result"
        finally:
            log.append("closed")

    async def stream(log):
        try:
            while len(log) < 3:
                await asyncio.sleep(NAP)
                try:
                    log.append((yield len(log)))
                except KeyError as error:
                    log.append(repr(error))
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    @types.coroutine
    def old_style(): yield

    @contextlib.contextmanager
    def timer(swallow=False):
        try: yield "value"
        except KeyError:
            if not swallow: raise

    @contextlib.asynccontextmanager
    async def async_timer(): yield "async value"

    class Timer:
        def __enter__(self): return self
        def __exit__(self, *exception): return False

    def recurse(depth):
        time.sleep(NAP)
        return depth and recurse(depth - 1)

    def threaded(barrier):
        barrier.wait()
        time.sleep(NAP)
        raise KeyError
"""
PROGRAM = """
    import asyncio, concurrent.futures, contextlib, inspect, threading, time
    from lib import *

    async def main():
        print(await asyncio.gather(fetch(3), fetch(1)), await decorated(), await old_style())
        task = asyncio.ensure_future(fetch(1000))
        await asyncio.sleep(0); await asyncio.sleep(NAP)
        task.cancel()
        print(await asyncio.gather(task, return_exceptions=True))
        log = []; items = stream(log)
        print(await items.asend(None), await items.asend("a"), await items.athrow(KeyError(1)))
        print([item async for item in items], log)
        log = []; items = stream(log)
        await anext(items); await items.aclose(); print(log)
        global abandoned
        abandoned = stream(left); await anext(abandoned)
        async with async_timer() as value:
            await asyncio.sleep(NAP); print(value)

    left = []; asyncio.run(main()); print(left)

    log = []; items = batches(log)
    print(next(items), items.send("a"), items.throw(KeyError(1)))
    time.sleep(10 * NAP)
    try: items.send("stop")
    except StopIteration as stop: print(stop.value, log)
    log = []; items = batches(log); next(items); items.close(); print(log)

    with timer(swallow=True) as value:
        time.sleep(NAP); print(value); raise KeyError
    with contextlib.ExitStack() as stack:
        stack.enter_context(timer()); time.sleep(NAP)
    with Timer(): time.sleep(NAP)
    recurse(2)
    barrier = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        print([f.exception() for f in [pool.submit(threaded, barrier) for _ in range(4)]])
    for f in fetch, batches, stream, decorated:
        print(inspect.iscoroutinefunction(f), inspect.isgeneratorfunction(f),
              inspect.isasyncgenfunction(f))
"""
RULES = """
    rules:
      - target: [lib:fetch, lib:decorated, lib:batches, lib:stream, lib:recurse, lib:threaded]
      - lib:old_style
      - target: [lib:timer, lib:async_timer, lib:Timer]
        kind: context
"""
NAP = 0.019


@pytest.fixture(scope="module", params=["recorder", pytest.param("nsys", marks=pytest.mark.nsys)])
def named(request, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("durations"))
    job.write("lib.py", LIBRARY)
    job.write("main.py", PROGRAM)
    result = both_ways(job, RULES, "main.py")
    assert all(line.startswith("autonvtx:") for line in result.stderr.splitlines())
    ranges = job.ranges()
    if request.param == "nsys":
        nsys = request.getfixturevalue("nsys")
        command = [*AUTONVTX, "run", "--rules", "app.yaml", "--", PYTHON, "main.py"]
        assert result.stdout in job.execute(*nsys.profile("report"), *command).stdout
        profiled = nsys.ranges(job.folder / "report.nsys-rep")
        assert names_in(profiled) == names_in(ranges)
        ranges = profiled
    return lambda name: [r for r in ranges if r.name == name]


def test_coroutines_overlap_and_end_when_cancelled(named):
    slow, quick, cancelled = named("fetch")
    assert slow.seconds > 3 * NAP and quick.seconds > NAP
    assert quick.start < slow.end
    assert cancelled.seconds > NAP and cancelled.end < named("stream")[0].start
    assert [r.seconds > NAP for r in named("decorated")] == [True]


def test_each_resumption_of_a_generator_is_a_range(named):
    resumptions = named("batches")
    assert len(resumptions) == 6
    assert all(r.seconds > NAP for r in resumptions[:3])
    assert resumptions[3].start - resumptions[2].end > 10 * NAP * 1e9


def test_each_resumption_of_an_async_generator_is_a_range(named):
    resumptions = named("stream")
    assert len(resumptions) == 8
    assert all(r.seconds > NAP for r in resumptions[:3])
    assert all(a.end <= b.start for a, b in itertools.pairwise(resumptions))


def test_a_context_covers_its_block(named):
    blocks = named("timer") + named("async_timer") + named("Timer")
    assert [r.seconds > NAP for r in blocks] == [True] * 4


def test_recursion_nests(named):
    outer, middle, inner = named("recurse")
    assert outer.contains(middle) and middle.contains(inner)


def test_threads_keep_their_own_ranges_through_exceptions(named):
    ranges = named("threaded")
    assert len({r.thread for r in ranges}) == len(ranges) == 4
    assert all(r.seconds > NAP for r in ranges)
