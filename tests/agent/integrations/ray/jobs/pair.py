"""Two actors, called in turn. With `endless`, it goes on until a file `enough` appears."""

import itertools
import json
import os
import sys
import time

import ray
from start import start_ray


@ray.remote(num_cpus=0)
class Sampler:
    def sample(self, step):
        return step


@ray.remote(num_cpus=0)
class Learner:
    def learn(self, batch):
        return batch * 2


def train_step(step):
    return ray.get(learner.learn.remote(ray.get(sampler.sample.remote(step))))


start_ray()
sampler, learner = Sampler.remote(), Learner.remote()
results = [train_step(step) for step in range(1, 5)]
print("RESULT", json.dumps(results), flush=True)
for step in itertools.count(5) if "endless" in sys.argv else ():
    train_step(step)
    time.sleep(0.05)
    if os.path.exists("enough"):
        break
