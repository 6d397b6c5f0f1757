"""Actors on each node. Usage: nodes.py [kill | kill-driver | crash | await-report]"""

import glob
import json
import os
import signal
import sys
import time

import ray
from start import start_ray


@ray.remote(num_cpus=0)
class Learner:
    def learn(self, step, crash=False):
        if crash and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return step

    def nothing(self):
        return None

    def about(self):
        return {
            "python": sys.executable,
            "parent": os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")),
            "profiled": "NVTX_INJECTION64_PATH" in os.environ,
            "autonvtx": "autonvtx" in sys.modules,
            "node": ray.get_runtime_context().get_node_id(),
            "submitted": os.environ.get("SUBMITTED"),
            "sees_run": os.path.exists(os.environ["RUN"]),
        }


@ray.remote(num_cpus=0)
class Sampler(Learner.__ray_actor_class__):
    pass


@ray.remote(num_cpus=0, resources={"bare": 1})
def task_on_bare(step):
    return step


def place(cls, node, rank, **options):
    environment = {"env_vars": {"RANK": str(rank), "PYTHONPATH": "/nowhere"}}
    return cls.options(resources={node: 1}, runtime_env=environment, **options).remote()


def train_step(step):
    calls = {name: actor.learn.remote(step) for name, actor in actors.items()}
    calls["task"] = task_on_bare.remote(step=step)
    if mode == "crash" and step == 2:
        calls["far"] = actors["far"].learn.remote(step, crash=True)
    ray.get([actor.nothing.remote() for actor in actors.values()])
    return {name: ray.get(call) for name, call in calls.items()}


mode = sys.argv[1] if sys.argv[1:] else None
start_ray(runtime_env={"env_vars": {"RUN": os.environ["RUN"]}})
actors = {
    "head": place(Learner, "head", 0),
    "far": place(Learner, "far", 1, max_restarts=1, max_task_retries=1),
    "sampler": place(Sampler, "far", 1),
    "bare": place(Learner, "bare", 2),
}
about = {name: ray.get(actor.about.remote()) for name, actor in actors.items()}
results = [train_step(step) for step in range(1, 4)]
if mode == "kill":
    time.sleep(1)  # A killed process takes its last few milliseconds of ranges with it.
    for actor in actors.values():
        ray.kill(actor)
if mode == "kill-driver":
    os.kill(os.getpid(), signal.SIGKILL)
early = []
for _ in range(600 if mode == "await-report" else 0):
    if early := glob.glob(f"{os.environ['RUN']}/reports/Learner*.nsys-rep"):
        break
    time.sleep(0.1)
print("RESULT", json.dumps({"about": about, "results": results, "early": early}))
