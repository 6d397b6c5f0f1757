"""Each `with` block gets its own range, however its manager is shared and however it ends."""

import pytest

from tests.support.jobs import Job, names_in, steps_in
from tests.support.programs import both_ways, instrumented

LIBRARY = """
    import asyncio, contextlib, io

    class Base:
        def __enter__(self): return self
        def __exit__(self, *exception): return False
    class Raising:
        def __enter__(self): pass
        def __exit__(self, *exception): raise KeyError("from exit")
    class First(Base):
        def __enter__(self): return 1
    class Second(Base):
        def __enter__(self): return 2
    class Third(First):
        def __enter__(self): return super().__enter__()
    class Left(contextlib.AbstractContextManager):
        def __exit__(self, *exception): pass
    class Right(contextlib.AbstractContextManager):
        def __exit__(self, *exception): return True
    class Parent(Raising):
        def __enter__(self): pass
    class File(io.StringIO): pass

    class Async:
        async def __aenter__(self): await asyncio.sleep(0); return "async value"
        async def __aexit__(self, *exception): await asyncio.sleep(0)
    class AsyncRaising:
        def __aenter__(self): return asyncio.sleep(0, "from a plain function")
        async def __aexit__(self, *exception): raise KeyError("from aexit")
    class Both:
        def __enter__(self): pass
        def __exit__(self, *exception): pass
        async def __aenter__(self): self.__enter__()
        async def __aexit__(self, *exception): self.__exit__(*exception)

    class Shared:
        def __enter__(self): pass
        def __exit__(self, *exception): pass
    class SharedAsync:
        async def __aenter__(self): pass
        async def __aexit__(self, *exception): pass
    def made(): return contextlib.nullcontext()
    def made_async(): return contextlib.nullcontext()
    def mark(name): pass
"""
PROGRAM = """
    import asyncio, contextlib, inspect, threading
    import autonvtx
    from lib import *

    class Child(Parent):
        def __exit__(self, *exception): print("no super")

    def block(manager, name, error=None):
        try:
            with manager as value:
                mark(name)
                print(type(value).__name__)
                if error: raise error
        except Exception as caught:
            print(repr(caught), repr(caught.__context__))
        mark("outside")

    async def async_block(manager, name):
        try:
            async with manager as value:
                mark(name); print(value)
        except KeyError as caught:
            print(repr(caught))
        mark("outside")

    block(Raising(), "Raising", ValueError())
    for cls in First, Second, Third, Left, File: block(cls(), cls.__name__)
    block(Right(), "Right", ValueError())
    block(Base(), "no rule")
    block(Child(), "Parent"); block(Child(), "Parent")
    for cls in Async, AsyncRaising, Both: asyncio.run(async_block(cls(), cls.__name__))
    print([inspect.iscoroutinefunction(f) for f in (Async.__aenter__, Async.__aexit__,
                                                    AsyncRaising.__aenter__)])

    # In each of these, the first to enter is the first to leave.
    def in_threads(manager, name):
        entered, left = threading.Event(), threading.Event()
        def second():
            with manager:
                entered.set(); left.wait(); mark(f"{name} second")
        thread = threading.Thread(target=second)
        with manager:
            mark(f"{name} first"); thread.start(); entered.wait()
        mark(f"{name} between"); left.set(); thread.join()

    async def in_tasks(manager, name):
        entered, left = asyncio.Event(), asyncio.Event()
        async def enter(stack):
            if name == "annotated in tasks": stack.enter_context(manager)
            else: await stack.enter_async_context(manager)
        async def second():
            async with contextlib.AsyncExitStack() as stack:
                await enter(stack); entered.set(); await left.wait(); mark(f"{name} second")
        async with contextlib.AsyncExitStack() as stack:
            await enter(stack); mark(f"{name} first")
            task = asyncio.create_task(second()); await entered.wait()
        mark(f"{name} between"); left.set(); await task

    in_threads(Shared(), "Shared")
    in_threads(made(), "made")
    in_threads(autonvtx.annotate("annotated"), "annotated")
    asyncio.run(in_tasks(SharedAsync(), "SharedAsync"))
    asyncio.run(in_tasks(made_async(), "made_async"))
    asyncio.run(in_tasks(autonvtx.annotate("annotated in tasks"), "annotated in tasks"))

    stack = contextlib.ExitStack()
    stack.enter_context(autonvtx.annotate("handed over")); mark("handed over")
    thread = threading.Thread(target=stack.close); thread.start(); thread.join()
    mark("outside")
"""
RULES = """
    rules:
      - {target: lib:mark, name: "in {name}"}
      - lib:Left.__exit__
      - kind: context
        target: [lib:Raising, lib:First, lib:Second, lib:Third, lib:Left, lib:Right, lib:Parent,
                 lib:File, lib:Async, lib:AsyncRaising, lib:Both, lib:Shared, lib:SharedAsync,
                 lib:made, lib:made_async]
"""


@pytest.fixture(scope="module")
def ranges(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("blocks"))
    job.write("lib.py", LIBRARY)
    job.write("main.py", PROGRAM)
    job.write("app.yaml", RULES)
    plain = job.python("main.py")
    assert job.run("--rules", "app.yaml", "--", "python", "main.py").stdout == plain.stdout
    return job.ranges()


def contents(ranges, name):
    """For each range of this name, the marks inside it."""
    marks = [r for r in ranges if r.name.startswith("in ")]
    return [[m.name[3:] for m in marks if r.contains(m)] for r in ranges if r.name == name]


@pytest.mark.parametrize(
    "name",
    [
        *("Raising", "Second", "Third", "Left", "Right", "File"),
        *("Async", "AsyncRaising", "Both", "handed over"),
    ],
)
def test_a_block_has_one_range(ranges, name):
    assert contents(ranges, name) == [[name]]


def test_a_rule_covers_subclasses_whichever_method_they_override(ranges):
    assert contents(ranges, "First") == [["First"], ["Third"]]
    assert contents(ranges, "Parent") == [["Parent"], ["Parent"]]


def test_a_rule_on_exit_itself_fires_too(ranges):
    assert names_in(ranges)["Left.__exit__"] == 1


@pytest.mark.parametrize(
    "name", ["Shared", "made", "annotated", "SharedAsync", "made_async", "annotated in tasks"]
)
def test_threads_and_tasks_that_share_a_manager_keep_their_own_ranges(ranges, name):
    assert contents(ranges, name) == [[f"{name} first"], [f"{name} between", f"{name} second"]]


@pytest.mark.parametrize("target", ["lib:Step", "lib:step"])
def test_a_step_whose_exit_raises_is_unfinished_and_the_next_is_counted(job, target):
    job.write(
        "lib.py",
        """
        class Step:
            def __init__(self, number): self.number = number
            def __enter__(self): pass
            def __exit__(self, *exception): 1 / (self.number - 2)
        def step(number): return Step(number)
        """,
    )
    program = """
import lib
for number in 1, 2, 3:
    try:
        with lib.step(number): print(number)
    except ZeroDivisionError as error: print(error)
"""
    both_ways(job, f"step: {{target: {target}, kind: context}}", "-c", program)
    assert steps_in(job.ranges()) == [1, 3]


def test_a_block_from_before_the_window_does_not_end_another_threads_range(job):
    program = """
import threading, autonvtx, lib
shared, entered, go = autonvtx.annotate("shared"), threading.Event(), threading.Event()
def early():
    with shared: entered.set(); go.wait()
def late():
    with shared: go.set(); thread.join(); lib.mark()
thread = threading.Thread(target=early); thread.start(); entered.wait()
lib.step(late)
"""
    job.write("lib.py", "def mark(): pass\ndef step(work): work()")
    instrumented(job, "rules: [lib:mark]\nstep: lib:step", "-c", program, flags=["--steps", "1"])
    _, block, mark = job.ranges()
    assert block.name == "shared" and block.contains(mark)


@pytest.mark.parametrize("refused", ["__aenter__", "__aexit__", "__enter__ = __exit__"])
def test_a_method_that_a_class_refuses_with_none_is_left_alone(job, refused):
    program = f"""
        import asyncio
        cache = None
        class Guard:
            def __enter__(self): pass
            def __exit__(self, *exception): pass
            async def __aenter__(self): pass
            async def __aexit__(self, *exception): pass
            {refused} = None
        print(cache is None, asyncio.run(asyncio.sleep(0)), None in vars(Guard).values())
    """
    job.write("guard.py", program)
    both_ways(job, "rules: [{target: __main__:Guard, kind: context}]", "guard.py")
