"""`install`, `uninstall` and `annotate`."""

from tests.support.jobs import PYTHON, names_in, recorded_ranges, steps_in


def test_install_reaches_what_exists_and_what_comes_and_uninstall_undoes_it(job):
    job.write("lib.py", "def f(): pass\nclass C:\n    @classmethod\n    def m(cls): pass\n")
    job.write(
        "app.yaml",
        """
        rules:
          - target: [lib:f, __main__:early, __main__:late, __main__:cell, math:sqrt]
          - {target: lib:C.m, subclasses: true}
        step: __main__:late
        """,
    )
    job.write(
        "notebook.py",
        """
        import math, os, sys, autonvtx, lib
        from lib import f
        from math import sqrt
        def early(): f(); lib.C.m(); sqrt(4)
        def state():
            functions = f, lib.f, early, sqrt, math.sqrt, lib.C.m
            return functions, list(vars(lib.C)), dict(os.environ), list(sys.meta_path)
        before = state()
        print(autonvtx.install("app.yaml", steps="2", out="first").name)
        def late(): early(); cell()
        exec(compile("def cell(): pass", "<cell 2>", "exec"))
        late(); late(); late()
        autonvtx.install(["app.yaml"], out="second")
        f()
        autonvtx.uninstall()
        late()
        print(state() == before, type(sqrt).__name__, f.__closure__)
        try: autonvtx.install("absent.yaml")
        except ValueError as error: print("absent.yaml" in str(error))
        """,
    )
    result = job.python("notebook.py")
    assert result.stdout == "first\nTrue builtin_function_or_method None\nTrue\n"
    first = recorded_ranges(job.folder / "first")
    assert steps_in(first) == [2]
    assert names_in(first) == dict.fromkeys(("late", "early", "f", "C.m", "sqrt", "cell"), 1)
    assert names_in(recorded_ranges(job.folder / "second")) == {"f": 1}
    assert "autonvtx report first" in result.stderr and "internal error" not in result.stderr


ANNOTATED = """
    import asyncio, autonvtx
    @autonvtx.annotate
    def bare(): pass
    @autonvtx.annotate("fetch", domain="io", category="data", color="Green", payload=2)
    async def fetch(): await asyncio.sleep(0.02)
    class Model:
        @autonvtx.annotate
        @staticmethod
        def static(): pass
        @autonvtx.annotate("size", payload="no number")
        @property
        def size(self): return 1
    assert (Model().static(), Model().size) == (None, 1)
    def step(n):
        with autonvtx.annotate("block", payload=n):
            bare(); asyncio.run(fetch())
    for n in 1, 2, 3: step(n)
    print("done")
"""


def test_annotate_obeys_the_window(job):
    job.write("train.py", ANNOTATED)
    job.write("app.yaml", "step: __main__:step")
    job.run("--rules", "app.yaml", "--steps", "2", "--", PYTHON, "train.py")
    _, *ranges = job.ranges()
    assert [(r.domain, r.category, r.name, r.payload) for r in ranges] == [
        ("user", None, "block", 2),
        ("user", None, "bare", None),
        ("io", "data", "fetch", 2),
    ]
    assert ranges[2].seconds > 0.019


def test_annotate_alone_does_nothing(job):
    job.write("train.py", ANNOTATED)
    result = job.python("train.py")
    assert (result.stdout, result.stderr) == ("done\n", "")
    assert [path.name for path in job.folder.iterdir()] == ["train.py"]


def test_the_launcher_beats_install(job):
    program = "import autonvtx; print(autonvtx.install(out='other').name)"
    result = job.run("--", PYTHON, "-c", program)
    assert result.stdout == "run\n" and "install() is ignored" in result.stderr
