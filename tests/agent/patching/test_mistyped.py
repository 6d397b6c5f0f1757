"""The closing account suggests the nearest name for a mistyped target."""

import json
import re

import pytest

from tests.support.jobs import Job

PROJECT = {
    "mypkg/__init__.py": """
        __all__ = ["Lazy"]
        def __getattr__(name):
            open("asked", "a").write(name + " ")
            raise AttributeError(name)
    """,
    "mypkg/data.py": """
        def load_shard(): pass
        class Base:
            def fetch(self): pass
        class Heir(Base): pass
    """,
    "mypkg/layers/__init__.py": "from mypkg.layers import mlp",
    "mypkg/layers/mlp.py": "def forward(): pass",
    "mypkg/unused.py": "def f(): pass",
    "src/train.py": """
        import sys, mypkg.data, mypkg.layers
        class Net:
            def forward(self): pass
        if __name__ == "__main__":
            def train_step(): pass
            print("difflib" in sys.modules)
    """,
}
# A target, and how the account's line ends.
IN_MODULES = {
    "mypkg.data:load_shrad": "mypkg.data has no load_shrad; did you mean mypkg.data:load_shard?",
    "mypkg.data.Heir.fetc": "mypkg.data.Heir has no fetc; did you mean mypkg.data.Heir.fetch?",
    "mypkg.data:fetch": "did you mean mypkg.data:Base.fetch?",
    "mypkg.data:Bsae.*": "did you mean mypkg.data:Base.*?",
    "mypkg:Lazzy.run": "did you mean mypkg:Lazy.run?",
    "mypkg.data:zzz": "mypkg.data has no zzz",
}
IN_PACKAGES = {
    "mypkg.dta:load_shard": "there is no module mypkg.dta; did you mean mypkg.data:load_shard?",
    "mypkg.layers.mpl_.forward": "mypkg.layers has no mpl_",
    "mypkg.layers.mlps.forward": "did you mean mypkg.layers.mlp.forward?",
    "mypkg.layers.mlp.foward": "did you mean mypkg.layers.mlp.forward?",
    "mypkg.unused:f": "no process imported its module",
    "mypkg.unused:*": "no process imported its module",
}
IN_SCRIPT = {
    "__main__:trian_step": "did you mean __main__:train_step?",
    "__main__.Net.forwrd": "did you mean __main__.Net.forward?",
    "__main__:forward": "did you mean __main__:Net.forward?",
    "train:train_stp": "did you mean train:train_step?",
    "__main__:zzz": "no script defined it",
}


def run(job: Job, targets, *command):
    for name, text in PROJECT.items():
        job.write(name, text)
    job.write("app.yaml", json.dumps({"rules": list(targets)}))
    return job.run("--rules", "app.yaml", "--", *command, env={"PYTHONPATH": job.folder})


@pytest.mark.parametrize(
    ("cases", "command"),
    [
        (IN_MODULES, ["python", "src/train.py"]),
        (IN_PACKAGES, ["python", "src/train.py"]),
        (IN_SCRIPT, ["python", "src/train.py"]),
        (IN_SCRIPT, ["python", "-m", "src.train"]),
    ],
)
def test_the_account_suggests_the_nearest_name(job, cases, command):
    done = run(job, cases, *command)
    reasons = dict(re.findall(r"rule (\S+) .* never matched: (.*)", done.stderr))
    assert {key: reasons[key][-len(end) :] for key, end in cases.items()} == cases
    assert done.stdout == "False\n"
    assert not (job.folder / "asked").exists()


def test_a_script_that_the_command_does_not_show_is_found_by_the_agent(job):
    job.write("start.sh", "cd src && python train.py")
    done = run(job, ["mypkg.data:load_shard", "__main__:trian_step"], "sh", "start.sh")
    assert "did you mean __main__:train_step?" in done.stderr


def test_rules_that_match_record_no_choices(job):
    targets = ["mypkg.data.load_shard", "mypkg.layers.mlp:forward", "__main__:train_step"]
    assert "never matched" not in run(job, targets, "python", "src/train.py").stderr
    assert not any("choices" in event for event in job.events("unmatched"))
