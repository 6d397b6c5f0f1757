"""One of two workers does not return in step 3, until `status` has named it.

With `runner`, an actor runs the steps and the driver only waits for it, as in verl.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import ray
from start import start_ray

GO_ON = os.path.abspath("go-on")


def placed(node):
    return {"resources": {node: 1}} if os.environ.get("CLUSTER") else {}


@ray.remote(num_cpus=0)
class Worker:
    def work(self, step):
        while step == 3 and os.environ["RANK"] == "1" and not os.path.exists(GO_ON):
            time.sleep(0.2)  # never returns
        return step


def train_step(workers, step):
    return ray.get([worker.work.remote(step) for worker in workers])


def train(workers):
    return [train_step(workers, step) for step in range(1, 6)]


def watch():
    """In a process of its own, as a user would."""
    command = [sys.executable, "-m", "autonvtx", "status", os.environ["RUN"], "--format", "json"]
    while not any(b'"step": 3, "length_ns"' in log for log in logs()):
        time.sleep(0.2)
    status = subprocess.run([*command, "--stacks"], capture_output=True)
    with open(GO_ON, "wb") as file:
        file.write(status.stdout)


def logs():
    return [path.read_bytes() for path in Path(os.environ["RUN"]).glob("processes/*.jsonl")]


start_ray()
workers = [
    Worker.options(runtime_env={"env_vars": {"RANK": str(rank)}}, **placed(node)).remote()
    for rank, node in enumerate(("head", "far"))
]
ray.get([worker.work.remote(0) for worker in workers])
(watcher := threading.Thread(target=watch)).start()
if "runner" in sys.argv:

    @ray.remote(num_cpus=0, **placed("far"))
    class Runner:
        def run(self, workers):
            return train(workers)

    results = ray.get(Runner.remote().run.remote(workers))
else:
    results = train(workers)
watcher.join()
print("RESULT", json.dumps({"results": results, "status": json.loads(Path(GO_ON).read_text())}))
os.unlink(GO_ON)
