"""Functions and classes of the script itself."""

import sys

import pytest

from tests.frameworks.launches import torchrun
from tests.support.jobs import AUTONVTX, names_in
from tests.support.needs import LOOPBACK
from tests.support.programs import both_ways

SCRIPT = """
    import functools, multiprocessing, sys
    try:
        import no_such_module
    except ImportError:
        def fallback(): return "fallback"

    def decorate(function):
        @functools.wraps(function)
        def inner(*args): return function(*args)
        return inner

    @decorate
    def work(
        x=1,
    ):
        return x

    early = work()
    if early == 2:
        def work(): return "never"

    class Model:
        def forward(self): return fallback()

    def train():
        print(early, work(2), Model().forward())
        if sys.argv[1:]:
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                print(pool.map(work, [5, 6]))
        else:
            print(sys.getprofile(), "autonvtx" in repr(sys.gettrace()).lower())

    if __name__ == "__main__":
        train()
"""
NAMES = ("work", "fallback", "Model.forward", "train")
ONCE = {"work": 2, "fallback": 1, "Model.forward": 1, "train": 1}


def rules(module="__main__"):
    return f"rules: [{', '.join(f'{module}:{name}' for name in NAMES)}]"


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("__main__", ["pkg/train.py"]),
        ("__main__", ["-m", "pkg.train"]),
        ("__main__", ["-c", "import runpy; runpy.run_path('pkg/train.py', run_name='__main__')"]),
        ("pkg.train", ["-m", "pkg.train"]),
        ("train", ["pkg/train.py"]),
    ],
)
def test_ways_to_run_a_script(job, module, command):
    job.write("pkg/train.py", SCRIPT)
    both_ways(job, rules(module), *command)
    assert names_in(job.ranges()) == ONCE


def test_wildcards_take_what_the_script_defines(job):
    job.write(
        "train.py", SCRIPT.replace("import functools,", "from json import dumps; import functools,")
    )
    both_ways(job, "rules: [{target: '__main__:*', exclude: [decorate]}]", "train.py")
    assert names_in(job.ranges()) == ONCE


@pytest.mark.parametrize(("method", "imports"), [("fork", 0), ("spawn", 1), ("forkserver", 1)])
def test_children_of_multiprocessing(job, method, imports):
    job.write("train.py", SCRIPT)
    both_ways(job, rules(), "train.py", method)
    ranges = job.ranges()
    parent = next(r.pid for r in ranges if r.name == "train")
    assert names_in([r for r in ranges if r.pid == parent]) == ONCE
    assert names_in([r for r in ranges if r.pid != parent]) == {"work": 2 + imports}


def test_beside_coverage(job):
    job.write("train.py", SCRIPT)
    reports = []
    for run in (job.python, lambda *command: both_ways(job, rules(), *command)):
        run("-m", "coverage", "run", "--branch", "train.py")
        reports.append(job.python("-m", "coverage", "report", "-m", "train.py").stdout)
    assert reports[0] == reports[1]
    fired = names_in(job.ranges())
    assert fired["Model.forward"] == fired["fallback"] == 1
    if sys.version_info >= (3, 12):
        assert fired == ONCE
    else:
        assert [note["kind"] for note in job.events("note")] == ["tracer"]


def test_beside_a_debugger(job):
    job.write("train.py", "def work(x):\n    y = x + 1\n    return y\n\nprint(work(1), work(2))\n")
    commands = "break 3\ncontinue\np y\ncontinue\np y\nclear 1\ncontinue\nquit\n"
    result = both_ways(job, "rules: [__main__:work]", "-m", "pdb", "train.py", stdin=commands)
    assert "(Pdb) 2\n" in result.stdout and "(Pdb) 3\n" in result.stdout
    assert names_in(job.ranges())["work"] >= 1


def test_a_function_pickled_by_value_runs_with_and_without_autonvtx(job):
    job.write(
        "send.py",
        """
        import cloudpickle, subprocess, sys, os
        class Base:
            def get(self, n): return sum(count(n))
        def count(n): yield from range(n)
        def work(x): return Base().get(x)
        open("work.pickle", "wb").write(cloudpickle.dumps((work, Base)))
        load = "import pickle, sys; f, B = pickle.load(open('work.pickle', 'rb'))"
        load += "; type('Heir', (B,), {})"
        subprocess.run([sys.executable, "-c", load + "; print(f(4))"], check=True)
        absent = "import sys; sys.modules['autonvtx'] = None; " + load + "; print(f(5))"
        subprocess.run([sys.executable, "-c", absent], env={}, check=True)
        """,
    )
    sent = "[{target: __main__:work, name: 'work {x}'}, __main__:count, "
    both_ways(job, f"rules: {sent} {{target: __main__:Base.get, subclasses: true}}]", "send.py")
    assert names_in(job.ranges()) == {"work 4": 1, "Base.get": 1, "count": 5}


def test_a_function_that_a_loop_defines_anew(job):
    job.write("sweep.py", "for rate in 1, 2, 3:\n    def step(): return rate\n    print(step())\n")
    both_ways(job, "rules: [__main__:step]", "sweep.py")
    assert names_in(job.ranges()) == {"step": 3}


def test_a_wildcard_stops_tracing_after_the_last_definition(job):
    job.write("train.py", "import sys\ndef main(): print(sys.gettrace())\nstatus = main()\n")
    both_ways(job, "rules: ['__main__:*']", "train.py")
    assert names_in(job.ranges()) == {"main": 1}


@pytest.mark.torch
def test_under_torchrun(job):
    job.write("train.py", SCRIPT)
    job.write("app.yaml", rules())
    job.execute(
        LOOPBACK,
        *AUTONVTX,
        "run",
        "--rules",
        "app.yaml",
        "--out",
        "run",
        "--",
        *torchrun(),
        "train.py",
    )
    for rank in 0, 1:
        assert names_in([r for r in job.ranges() if r.rank == rank]) == ONCE
