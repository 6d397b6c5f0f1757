import json
import re
import shutil
import sysconfig
import venv

import pytest

from tests.support.jobs import PYTHON, REPOSITORY, Job, names_in

PROJECT = {
    "mypkg/__init__.py": """
        __version__ = "1.5"
        def __getattr__(name):
            if name == "Lazy":
                from mypkg.lazy import Lazy
                return Lazy
            raise AttributeError(name)
    """,
    "mypkg/lazy.py": "class Lazy:\n    def run(self): pass",
    "mypkg/data.py": """
        import os
        from json import dumps
        print("NOISE"); os.write(1, b"NOISE"); os.write(2, b"NOISE")
        LIMIT = 3
        def load_shard(path, split): pass
        class Base:
            def fetch(self): pass
        base = Base()
    """,
    "mypkg/layers/__init__.py": "",
    "mypkg/layers/__main__.py": "open('ran', 'w')",
    "mypkg/layers/mlp.py": """
        class MLP:
            def forward(self, x): pass
        class LayerNorm:
            def forward(self, x): pass
    """,
    "mypkg/layers/bare/attention.py": "class Attention:\n    def forward(self, x): pass",
    "needy.py": "import absent_dependency",
    "quits.py": "raise SystemExit('usage: quits')",
    "dies.py": "import os; os._exit(0)",
    "lingers.py": """
        import threading, time
        threading.Thread(target=time.sleep, args=(1000,)).start()
        def f(): pass
    """,
    "train.py": """
        from collections import UserDict
        from mypkg.data import load_shard
        open("ran", "w")
        class Net(UserDict):
            def forward(self, x): pass
        class Plain:
            @staticmethod
            def make(size=open("ran", "w")): pass
        if __name__ == "__main__":
            @open("ran", "w")
            async def evaluate(split, /, *rest, batch: open("ran", "w")): pass
    """,
}
# A rule, its result, and some of what is said about it.
CASES = [
    ("mypkg.data:load_shard", "ok", ""),
    ("mypkg.data.Base.fetch", "ok", "-> mypkg.data:Base.fetch"),
    ("mypkg:Lazy.run", "ok", "-> mypkg.lazy:Lazy.run"),
    ("mypkg.layers.*.forward", "missing", "for methods, write mypkg.layers.*.*.forward"),
    ("mypkg.layers.*.*.forward", "ok", "-> mypkg.layers.bare.attention:Attention.forward"),
    ("mypkg.data:load_shrad", "missing", "did you mean mypkg.data:load_shard?"),
    ("mypkg.dta:load_shard", "missing", "did you mean mypkg.data:load_shard?"),
    ("mypgk.data:load_shard", "missing", "did you mean mypkg.data:load_shard?"),
    ("mypkg.data.Bsae.fetch", "missing", "did you mean mypkg.data.Base.fetch?"),
    ("mypkg.data:Bas.fetch", "missing", "did you mean mypkg.data:Base.fetch?"),
    ("mypkg.data:fetch", "missing", "did you mean mypkg.data:Base.fetch?"),
    ("mypkg.layer.*:*", "missing", "did you mean mypkg.layers.*:*?"),
    ("mypkg.layers.*:*.foward", "missing", "did you mean mypkg.layers.*:*.forward?"),
    ("mypkg.data:dump*", "missing", "not what it imports"),
    ("mypkg.data:Base", "missing", "is a class"),
    ("mypkg.data:LIMIT", "missing", "cannot be timed"),
    ("mypkg.data", "missing", "is a module"),
    ("mypkg.data:größe", "missing", "has no größe"),
    ({"target": "mypkg.data:*", "exclude": "*"}, "missing", "exclude leaves none"),
    ({"target": "mypkg.data:Base.fetc", "subclasses": True}, "missing", "Base.fetch?"),
    ({"target": "mypkg.data:Base.other", "subclasses": True}, "at run time", "subclass"),
    ({"target": "mypkg.data:new", "requires": "mypkg>=2"}, "skipped", "requires mypkg>=2"),
    ({"target": "mypkg.data:new", "requires": "mypkg>=1"}, "missing", "has no new"),
    ({"target": "mypkg.data:load_shard", "name": "{splt}"}, "failed", "did you mean split?"),
    ({"target": "mypkg.data:load_shard", "payload": "n"}, "failed", "it has path, split"),
    ({"target": "mypkg.data:*", "name": "{split}"}, "ok", "Base.fetch has no such argument"),
    ("needy:f", "failed", "No module named 'absent_dependency'"),
    ("quits:f", "failed", "SystemExit: usage: quits"),
    ("dies:f", "failed", "ended the process"),
    ("lingers:f", "ok", ""),
    ("*:forward", "at run time", "wildcard"),
    ("train:evaluate", "ok", "-> __main__:evaluate"),
    ("train.Net.forwrd", "missing", "did you mean train.Net.forward?"),
    ("train:load_shard", "at run time", "imports or assigns"),
    ("mypkg.layers.__main__:f", "failed", "was not imported"),
    ({"target": "__main__:evaluate", "name": "{split} {batch.size}"}, "ok", ""),
    ({"target": "__main__:Plain.make", "payload": "sise"}, "failed", "did you mean size?"),
    ("__main__:*.forward", "ok", "-> __main__:Net.forward"),
    ("__main__:evaluat", "missing", "did you mean __main__:evaluate?"),
    ("__main__:Net.forwrd", "missing", "did you mean __main__:Net.forward?"),
    ("__main__:Plain.update", "missing", "has no update"),
    ("__main__:Net.update", "at run time", "from elsewhere"),
    ("__main__:load_shard", "at run time", "imports or assigns"),
]


def make_project(job):
    for name, text in PROJECT.items():
        job.write(name, text)


def write_rules(job, *rules):
    job.write("app.yaml", "rules:\n" + "".join(f"  - {json.dumps(rule)}\n" for rule in rules))


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("check"))
    make_project(job)
    write_rules(job, *(rule for rule, _, _ in CASES))
    yield job, job.autonvtx("check", "--rules", "app.yaml", "train.py", status=1)
    job.close()


@pytest.mark.parametrize("index", range(len(CASES)), ids=[str(case[0]) for case in CASES])
def test_each_rule_gets_its_verdict(checked, index):
    _, status, words = CASES[index]
    entry = re.search(rf"(?m)^(\S.*?) +app.yaml:{index + 2} .*\n((?: .*\n)*)", checked[1].stdout)
    assert entry[1] == status, entry[0]
    assert words in entry[2]


def test_no_script_runs_and_imports_stay_quiet(checked):
    job, result = checked
    assert not (job.folder / "ran").exists()
    assert "NOISE" not in result.stdout
    assert result.stderr == ""


def test_what_check_lists_is_what_a_run_times(job):
    make_project(job)
    write_rules(job, {"target": "mypkg.layers.*:*.forward", "exclude": ["*Norm.*"]})
    listed = re.findall(r"-> \S+:(\S+)", job.autonvtx("check", "--rules", "app.yaml").stdout)
    program = """
from mypkg.layers import mlp
from mypkg.layers.bare import attention
for layer in (mlp.MLP, mlp.LayerNorm, attention.Attention):
    layer().forward(1)
"""
    job.run("--rules", "app.yaml", "--", PYTHON, "-c", program)
    assert listed == sorted(names_in(job.ranges())) == ["Attention.forward", "MLP.forward"]


def test_what_cannot_be_known_or_is_disabled_does_not_fail(job):
    write_rules(job, "__main__:f", {"target": "json:größe", "enabled": False})
    environment = {"AUTONVTX_RULES": "app.yaml", "PYTHONIOENCODING": "ascii"}
    result = job.autonvtx("check", env=environment)
    assert result.stdout.endswith("your rules: 1 at run time, 1 missing\n")
    assert result.stderr == ""
    assert not (job.folder / "autonvtx-runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rules", "bad.yaml"], "bad.yaml:1: unknown key 'rule'"),
        (["bad.yaml"], "write --rules bad.yaml"),
        (["absent.py"], "cannot read the script"),
        (["bad.py"], "line 1"),
    ],
)
def test_bad_input_exits_2(job, arguments, cause):
    job.write("bad.yaml", "rule: []")
    job.write("bad.py", "def (")
    assert cause in job.autonvtx("check", *arguments, status=2).stderr


def test_targets_are_resolved_in_the_python_on_path_which_may_lack_autonvtx(job):
    home = job.folder / "bare"
    venv.create(home, symlinks=True)
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(home)})
    job.write(f"{packages}/only_there.py", "__version__ = '2.0'\ndef f(): pass")
    job.write(f"{packages}/sitecustomize.py", "print('Welcome', end='', flush=True)")
    write_rules(job, {"target": "only_there:f", "requires": "only_there>=2"}, "yaml:load")
    shown = job.autonvtx(
        "check", "--rules", "app.yaml", env={"PATH": home / "bin"}, status=1
    ).stdout
    assert shown.startswith(f"checking in {home}/bin/python (Python 3.")
    assert re.search(r"(?m)^ok .* only_there:f$", shown)
    assert "there is no module yaml" in shown


def test_a_python_that_autonvtx_cannot_run_in_is_named_and_passed_over(job):
    old = job.write("bin/python", "#!/bin/sh\necho 3.8.18")
    old.chmod(0o755)
    write_rules(job, "yaml:load")
    shown = job.autonvtx("check", "--rules", "app.yaml", env={"PATH": old.parent}).stdout
    assert shown.startswith(f"{old} is not a working Python 3.10 or later")
    assert f"checking in {PYTHON} " in shown


def test_packs(job):
    # A copy of the package finds its packs beside it.
    shutil.copytree(REPOSITORY / "autonvtx", job.folder / "autonvtx")
    make_project(job)
    job.write("rules/mypkg.yaml", "rules: [mypkg.data:load_shard, mypkg.data:gone, needy:f]")
    job.write("rules/other.yaml", "rules: [absent_framework:f]")
    shown = job.autonvtx("check").stdout
    assert re.search(r"(?m)^missing +mypkg.yaml:1 +mypkg.data:gone$", shown)
    assert "pack mypkg: 1 ok, 1 missing, 1 skipped" in shown
    assert "pack other: its framework is not installed" in shown
    assert "load_shard" not in shown

    named = job.autonvtx("check", "--strict", "--rules", "mypkg", status=1).stdout
    assert "load_shard" in named and "needs absent_dependency" in named and "other" not in named

    write_rules(job, "json:dumps")
    assert "pack" not in job.autonvtx("check", "--strict", "--rules", "app.yaml").stdout
