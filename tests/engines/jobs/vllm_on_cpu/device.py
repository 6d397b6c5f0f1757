import os

from vllm.platforms.cpu import CpuPlatform

_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """Keeps what a GPU's job would have: its start method, executor and scheduling."""
        method = os.environ.get(_METHOD, "fork")
        executor = config.parallel_config.distributed_executor_backend
        is_async = config.scheduler_config.async_scheduling
        super().check_and_update_config(config)
        os.environ[_METHOD] = method
        config.parallel_config.distributed_executor_backend = executor
        if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0":  # The first one would need streams.
            config.scheduler_config.async_scheduling = is_async
