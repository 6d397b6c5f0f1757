"""A trainer, itself an actor, whose two workers all-reduce in each of three steps."""

import json

import ray
from start import start_ray


@ray.remote(num_cpus=0)
class Member:
    def join(self, rank):
        from ray.util import collective

        self.rank = rank
        collective.init_collective_group(2, rank, backend="gloo")

    def share(self, step):
        import torch
        from ray.util import collective

        # Its own optimizer must not count while the trainer does.
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            optimizer.step()
        value = torch.tensor([step + self.rank])
        collective.allreduce(value)
        return int(value)


@ray.remote(num_cpus=0)
class Trainer:
    def fit(self):
        self.members = [Member.remote() for _ in range(2)]
        ray.get([member.join.remote(rank) for rank, member in enumerate(self.members)])
        return [self.train_step(step) for step in range(1, 4)]

    def train_step(self, step):
        return ray.get([member.share.remote(step) for member in self.members])


start_ray()
trainer = Trainer.remote()
print("RESULT", json.dumps(ray.get(trainer.fit.remote())))
