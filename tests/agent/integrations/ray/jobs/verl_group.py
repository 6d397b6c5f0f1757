"""A verl-style controller with an actor and a critic, colocated on two workers."""

import json

import ray
from start import start_ray
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
)
from verl.utils.profiler import DistProfiler, ProfilerConfig
from verl.utils.profiler.config import NsightToolConfig


class Actor(Worker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def update_actor(self, step):
        return self.helper(step) + self.rank

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    async def send_weights(self):
        return "sent"

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def enable_own_profiler(self):
        config = ProfilerConfig(tool="nsys", enable=True, all_ranks=True)
        self.profiler = DistProfiler(self.rank, config, NsightToolConfig())

    def helper(self, step):
        return 10 * step


class Critic(Worker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def update_critic(self):
        return self.rank


def train_step(step):
    return [actor.update_actor(step), critic.update_critic(), actor.send_weights()]


start_ray()
classes = {"actor_rollout": Actor, "critic": Critic}
colocated = create_colocated_worker_cls(
    {role: RayClassWithInitArgs(ray.remote(cls)) for role, cls in classes.items()}
)
pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
groups = RayWorkerGroup(pool, colocated).spawn(list(classes))
actor, critic = groups["actor_rollout"], groups["critic"]
actor.enable_own_profiler()
print("RESULT", json.dumps([train_step(step) for step in range(1, 5)]))
