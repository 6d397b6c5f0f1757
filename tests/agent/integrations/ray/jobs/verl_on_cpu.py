"""Lets verl's own trainers, workers and FSDP engine run with no GPU. verl imports it everywhere.

Only the device and the inference server are stand-ins: the server answers with random tokens.
"""

import os
import random
import sys

import ray
import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


def zero(*args, **kwargs):
    return 0


async def idle(*args, **kwargs):
    pass


class CpuDevice:
    empty_cache = ipc_collect = manual_seed = manual_seed_all = reset_peak_memory_stats = zero
    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = zero
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def mem_get_info(self, *args):
        return 1, 1

    def get_device_name(self, *args):
        return "CPU"


@platform_manager.PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "generic", CpuDevice()
    set_device = synchronize = empty_cache = set_allocator_settings = zero
    manual_seed = manual_seed_all = zero

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


platform_manager.set_platform(CpuPlatform())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # Engines are registered under no other key.
sys.modules["trl"] = None  # verl uses it if it is there, and fails on the release that we test.

# These read the platform as they are imported.
from verl.utils import distributed  # noqa: E402
from verl.workers.rollout import base, replica  # noqa: E402

join_group = distributed.initialize_global_process_group_ray
distributed.initialize_global_process_group_ray = lambda timeout_second=None, backend=None: (
    join_group(timeout_second, "gloo")  # verl would ask for "cpu:gloo,cpu:gloo".
)


class WeightSink(base.BaseRollout):
    resume = release = idle

    async def update_weights(self, weights, **options):
        list(weights)


class RandomServer:
    wake_up = sleep = clear_kv_cache = abort_all_requests = resume_generation = idle

    async def generate(self, **request):
        return replica.TokenOutput(
            token_ids=random.choices(range(3, 9), k=4),
            log_probs=[-1.0] * 4,
            stop_reason="completed",
            extra_fields={"global_steps": 0},
        )


class RandomReplica(replica.RolloutReplica):
    async def launch_servers(self):
        self._server_handle = ray.remote(RandomServer).options(num_cpus=0).remote()
        self.servers, self._server_address = [self._server_handle], f"random{self.replica_rank}"


replica.RolloutReplicaRegistry.register("random", lambda: RandomReplica)
base._ROLLOUT_REGISTRY["random", "async"] = f"{__name__}.WeightSink"
