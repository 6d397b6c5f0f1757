"""`uninstall()` leaves none of the integrations' patches behind."""

import json

import pytest

from tests.support.jobs import PYTHON
from tests.support.needs import LOOPBACK

# Prints the functions of the named packages that differ while installed, and afterwards.
COMPARE = """
import json, sys, types, autonvtx
def functions():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in sys.argv[1:] and type(module) is types.ModuleType:
            classes = [v for v in vars(module).values() if issubclass(type(v), type)]
            for owner in module, *classes:
                for key, value in vars(owner).items():
                    if type(value) is types.FunctionType:
                        place = name if owner is module else f"{name}.{owner.__name__}"
                        found[f"{place}.{key}"] = value, id(value.__code__)
    return found
def changed():
    now = functions()
    return sorted(name for name in before if now.get(name) != before[name])
before = functions()
autonvtx.install(out="run", modules=True)
during = changed()
use()
autonvtx.uninstall()
print("RESULT", json.dumps([during, changed(), left()]))
"""


def compare(job, program, *packages):
    job.write("notebook.py", program + COMPARE)
    done = job.execute(LOOPBACK, PYTHON, "notebook.py", *packages)
    assert "internal error" not in done.stderr
    return json.loads(done.stdout.rpartition("RESULT")[2])


@pytest.mark.torch
def test_torch(job):
    program = "import torch, torch._dynamo.compiled_autograd\nuse = left = list\n"
    during, after, _ = compare(job, program, "torch")
    assert "torch._dynamo.compiled_autograd._enable" in during
    assert after == []


@pytest.mark.slow
@pytest.mark.framework("verl")
def test_ray_and_verl(job):
    program = """
import ray, verl.utils.profiler.profile
from verl.single_controller.ray import base
@ray.remote(num_cpus=0)
class TaskRunner:
    def run(self): return 1
def use():
    global call
    ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
             object_store_memory=100_000_000)
    assert ray.get(TaskRunner.remote().run.remote()) == 1
    call = base.func_generator(None, "update", None, None, None, True)
    assert len(left()) == 2
def left():
    cls = TaskRunner.__ray_metadata__.modified_class
    assert ray.get(TaskRunner.remote().run.remote()) == 1
    return sorted({*vars(cls), *vars(type(call))} & {"_autonvtx_role", "__call__"})
"""
    during, after, left = compare(job, program, "ray", "verl")
    assert {"verl.utils.profiler.profile.DistProfiler.__init__", "ray.shutdown"} <= set(during)
    assert after == left == []
