"""Every kind of target gets its range, and behaves as before."""

import pytest

from tests.support.jobs import names_in
from tests.support.programs import both_ways, instrumented

LIBRARY = """
    import functools
    from json import dumps

    def plain(x): return x + 1
    def _private(): return 0

    @functools.lru_cache
    def cached(x): return x * 2

    add_two = functools.partial(max, 2)

    class Base:
        def method(self): return "method"
        @classmethod
        def make(cls): return cls.__name__
        @staticmethod
        def static(x): return x
        @property
        def size(self): return self._size
        @size.setter
        def size(self, value): self._size = value
        @functools.cached_property
        def lazy(self): return []
        @functools.lru_cache
        def memo(self, x): return type(self).__name__, x
        def __len__(self): return 3
        class Inner:
            def method(self): return "inner"

    class Child(Base): pass
    class LayerNorm(Base):
        def method(self): return "norm " + super().method()

    class Model:
        def __call__(self): return "called"
    first, second = Model(), Model()
"""
USE_IT_ALL = """
    import copy, math, pickle, lib
    base = lib.Base(); base.size = 4
    print(lib.plain(1), lib._private(), lib.cached(2), lib.cached(2), lib.cached.cache_info())
    print(lib.add_two(1), lib.dumps([]), math.sqrt(4), lib.first(), lib.second())
    print(base.method(), base.make(), lib.Child.make(), base.static(1), lib.Base.static(2))
    print(base.size, base.lazy is base.lazy, base.memo(1), len(base), base.Inner().method())
    print(lib.Child().method(), lib.LayerNorm().method(), sorted(vars(lib.Child)))
    for f in lib.plain, lib.cached, math.sqrt, lib.Base.static:
        print(pickle.loads(pickle.dumps(f)) is f, copy.deepcopy(f) is f, f.__name__)
    print(pickle.loads(pickle.dumps(lib.add_two))(7), pickle.dumps(lib.first))
"""


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("[lib:plain, lib.Base.method]", {"plain": 1, "Base.method": 3}),
        ("[lib:Base.make, lib:Base.static]", {"Base.make": 2, "Base.static": 2}),
        ("[lib:Base.size, lib:Base.lazy]", {"Base.size": 1, "Base.lazy": 1}),
        ("[lib:cached, lib:Base.memo]", {"cached": 2, "Base.memo": 1}),
        ("[lib:add_two, math:sqrt]", {"add_two": 1, "sqrt": 1}),
        ("[lib:Child.method, lib:Child.make]", {"Child.method": 1, "Child.make": 1}),
        ("[lib:first]", {"first": 1}),
        ("[lib:Base.__len__, lib:Base.Inner.method]", {"Base.__len__": 1, "Base.Inner.method": 1}),
        (
            "[{target: 'lib:*', exclude: ['Base.*', '*Norm.*']}]",
            {"plain": 1, "_private": 1, "cached": 2},
        ),
        ("['l?b:*.method']", {"Base.method": 3, "LayerNorm.method": 1, "Base.Inner.method": 1}),
        ("['lib.Base.m*']", {"Base.method": 3, "Base.make": 2, "Base.memo": 1}),
        (
            "[{target: lib:Base.method, subclasses: true}]",
            {"Base.method": 3, "LayerNorm.method": 1},
        ),
        ("[lib:plain, {target: lib:plain, name: later}]", {"later": 1}),
        ("['lib:[pc]*', {target: lib:plain, enabled: false}]", {"cached": 2}),
        (
            "[{target: lib:plain, requires: pytest>=7}, {target: lib:cached, requires: pytest<7}]",
            {"plain": 1},
        ),
    ],
)
def test_kinds_of_target(job, rules, expected):
    job.write("lib.py", LIBRARY)
    job.write("main.py", USE_IT_ALL)
    both_ways(job, f"rules: {rules}", "main.py")
    assert names_in(job.ranges(), "app") == expected


def test_subclasses_defined_later_and_elsewhere(job):
    job.write(
        "lib.py",
        """
        class Base:
            seen = []
            def __init_subclass__(cls, tag=None): Base.seen.append(tag)
            def get(self): return 0
        """,
    )
    job.write(
        "main.py",
        """
        import lib
        class Mixin:
            def get(self): return 1
        class Mixed(Mixin, lib.Base, tag="t"): pass
        class Heir(Mixed): pass
        def local():
            class Local(lib.Base):
                def get(self): return 2
            return Local
        print(Mixin().get(), Mixed().get(), Heir().get(), local()().get(), lib.Base.seen)
        """,
    )
    both_ways(job, "rules: [{target: lib:Base.get, subclasses: true}]", "main.py")
    assert names_in(job.ranges()) == {"Mixed.get": 2, "local.<locals>.Local.get": 1}


def test_holders_from_before_the_patch_agree_with_it(job):
    job.write("pkg/__init__.py", "from .a import f\n")
    job.write("pkg/b.py", "from .a import f\nREGISTRY = [f]\ndef call(): return f()\n")
    job.write(
        "pkg/a.py",
        """
        import functools
        def f(): return 1
        from . import b
        class Compose:
            def __init__(self, *steps): self.steps, self.head = steps, steps[0]
        class Engine:
            def run(self): return 2
            __call__ = run
            TABLE = {"run": run}
        class Other:
            borrowed = staticmethod(f)
        def default(g=f): return g
        PIPE, PART, COSTS, KNOWN = Compose(f), functools.partial(f), {0: 0, f: 5, 1: 1}, {f}
        """,
    )
    job.write(
        "main.py",
        """
        import pickle, pkg
        from pkg import a, b
        holders = [pkg.f, b.f, b.REGISTRY[0], a.PIPE.steps[0], a.PIPE.head, a.PART.func,
                   a.default(), a.Other.borrowed]
        print([holder is a.f and holder() for holder in holders])
        print(a.COSTS[a.f], list(a.COSTS.values()), a.f in a.KNOWN)
        print(pickle.dumps([a.PIPE, a.PART]), a.Engine()(), a.Engine.TABLE["run"](None))
        """,
    )
    both_ways(job, "rules: [pkg.a:f, pkg.a:Engine.run]", "main.py")
    assert names_in(job.ranges()) == {"f": 8, "Engine.run": 2}


def test_unusual_ways_to_import(job):
    job.write("space/part.py", "def f(): return 'namespace'\n")
    job.write("again.py", "def f(): return 'reloaded'\n")
    job.write("elsewhere/file.py", "def f(): return 'by path'\n")
    job.write("lazy/deep.py", "class Thing:\n    def f(self): return 'lazy'\n")
    job.write(
        "lazy/__init__.py",
        """
        import importlib
        def __getattr__(name): return getattr(importlib.import_module("lazy.deep"), name)
        """,
    )
    job.write(
        "swapped.py",
        """
        import sys, types
        new = sys.modules[__name__] = types.ModuleType(__name__)
        new.f = lambda: "swapped"
        """,
    )
    job.write(
        "main.py",
        """
        import importlib, importlib.util, os, space.part, again, swapped, lazy
        importlib.reload(again)
        spec = importlib.util.spec_from_file_location("plugin", "elsewhere/file.py")
        plugin = importlib.util.module_from_spec(spec); spec.loader.exec_module(plugin)
        print(space.part.f(), again.f(), swapped.f(), plugin.f(), lazy.Thing().f())
        print(os.path.commonprefix(["imported", "imported earlier"]))
        print([type(m.__loader__).__name__ for m in (again, plugin)], type(again.__spec__.loader))
        """,
    )
    modules = ("space.part", "again", "swapped", "plugin")
    rules = [f"{{target: {name}:f, name: {name}}}" for name in modules]
    rules += ["lazy:Thing.f", "genericpath:commonprefix"]
    both_ways(job, f"rules: [{', '.join(rules)}]", "main.py")
    fired = names_in(job.ranges())
    assert fired.pop("commonprefix") >= 1
    assert fired == dict.fromkeys((*modules, "Thing.f"), 1)


def test_package_resources_and_import_warnings_are_unchanged(job):
    job.write("pkg/data.txt", "payload")
    job.write("pkg/__init__.py", "import warnings\nwarnings.warn('old', stacklevel=2)\ndef f(): 0")
    job.write(
        "main.py",
        """
        import importlib.machinery, importlib.resources, importlib.util, pkgutil, warnings
        loader = importlib.util.find_spec("pkg").loader
        print(isinstance(loader, importlib.machinery.SourceFileLoader), loader.is_package("pkg"))
        with warnings.catch_warnings(record=True) as caught:
            import pkg
        print(caught[0].filename, caught[0].lineno, pkgutil.get_data("pkg", "data.txt"))
        print((importlib.resources.files("pkg") / "data.txt").read_text(), pkg.f())
        """,
    )
    both_ways(job, "rules: [pkg:f]", "main.py")
    assert names_in(job.ranges()) == {"f": 1}


def test_rules_on_what_the_agent_itself_calls(job):
    job.write("main.py", "import json, os, time\nprint(json.dumps([1]), time.monotonic_ns() > 0)")
    rules = "rules: ['json.*:*', 'json:*', 'os:*', os:write, time:monotonic_ns, 'inspect:*']"
    both_ways(job, rules, "main.py")
    fired = names_in(job.ranges())
    assert fired["dumps"] >= 1 and fired["monotonic_ns"] >= 1


def test_a_target_that_cannot_be_patched_is_explained(job):
    job.write("lib.py", "class Thing: pass\nLIMIT = 3\ndef f(): pass\n")
    job.write("main.py", "import lib, datetime\nlib.f()")
    rules = "rules: [lib:Thing, lib:LIMIT, lib:typo, datetime:date.today, lib:f]"
    instrumented(job, rules, "main.py")
    assert {event["reason"] for event in job.events("unmatched")} == {
        "Thing is a class; name a method, or Thing.*",
        "LIMIT is of type int, which cannot be timed",
        "lib has no typo",
        "date.today belongs to a built-in type, which cannot be patched",
    }
    assert names_in(job.ranges()) == {"f": 1}


@pytest.mark.parametrize(
    "hook",
    [
        "sys.meta_path.insert(0, Delegating())",
        "sys.meta_path.insert(1, Delegating())",
        "wrapt.register_post_import_hook(lambda module: print('theirs'), 'lib')",
    ],
)
def test_beside_other_import_hooks(job, hook):
    job.write("lib.py", "def f(): return 'ran'\n")
    job.write(
        "main.py",
        f"""
        import importlib.util, sys, wrapt
        class Delegating:
            busy = False
            def find_spec(self, name, *_):
                if name != "lib" or self.busy: return None
                self.busy = True
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), print("theirs"))
                return spec
        {hook}
        import lib
        print(lib.f())
        """,
    )
    assert both_ways(job, "rules: [lib:f]", "main.py").stdout.count("theirs") == 1
    assert names_in(job.ranges()) == {"f": 1}


def test_a_function_that_is_held_elsewhere_stays_the_same_object(job):
    job.write(
        "lib.py",
        """
        import collections, dataclasses, weakref
        def named(): return 1
        def hashed(): yield 2
        def weak(): return 3
        @dataclasses.dataclass(frozen=True, slots=True)
        class Key:
            function: object
        Pair = collections.namedtuple("Pair", "function")
        PAIR, TABLE, WEAK = Pair(named), {Key(hashed): "found"}, weakref.WeakSet([weak])
        """,
    )
    job.write(
        "main.py",
        """
        import inspect, pickle, lib
        (key,) = lib.TABLE
        print(lib.TABLE[lib.Key(lib.hashed)], lib.weak in lib.WEAK, pickle.dumps([lib.PAIR, key]))
        print(lib.PAIR.function(), list(key.function()), [f() for f in lib.WEAK])
        print(inspect.getsource(lib.named), inspect.isgeneratorfunction(lib.hashed))
        """,
    )
    both_ways(job, "rules: ['lib:*']", "main.py")
    assert names_in(job.ranges()) == {"named": 1, "hashed": 2, "weak": 1}


def test_descriptors_managers_and_decorators_keep_their_ways(job):
    job.write(
        "lib.py",
        """
        import asyncio, functools, io, json, sys, wrapt
        @wrapt.decorator
        def spy(wrapped, instance, args, kwargs): return type(instance).__name__, wrapped(*args)
        def apply(how):
            return lambda f: functools.wraps(f)(lambda *args: how(f(*args)))
        class Codec:
            borrowed = staticmethod(json.dumps)
            @spy
            def spied(self, x): return x
        def shard(): return io.StringIO("a\\\\nb")
        def caller(): return sys._getframe(1).f_code.co_name
        @apply(asyncio.run)
        async def blocking(): return "ran"
        @apply(lambda items: items)
        def passed(): yield 1
        """,
    )
    job.write(
        "main.py",
        """
        import json, lib
        print(lib.Codec().spied(1), json.dumps(0), lib.caller(), lib.blocking(), *lib.passed())
        with lib.shard(): print(list(lib.shard()))
        """,
    )
    rules = "rules: ['lib:*', {target: lib:Codec.spied}, {target: lib:shard, kind: context}]"
    both_ways(job, rules, "main.py")
    assert names_in(job.ranges()) == {"Codec.spied": 1, "blocking": 1, "passed": 3, "shard": 1}


@pytest.mark.parametrize("target", ["json:loads", "*:*"])
def test_a_rule_on_what_the_agent_needs_in_order_to_load(job, target):
    both_ways(job, f"rules: ['{target}']", "-c", "import json; print(json.loads('1'))")
    assert names_in(job.ranges())["loads"] == 1
