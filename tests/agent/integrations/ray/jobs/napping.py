"""An actor on another node, whose time goes to one line."""

import time

import ray
from start import start_ray


@ray.remote(num_cpus=0, resources={"far": 1})
class Napper:
    def nap(self):
        time.sleep(0.5)


def train_step():
    ray.get(napper.nap.remote())


start_ray()
napper = Napper.remote()
for _ in range(6):
    train_step()
