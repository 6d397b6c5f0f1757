"""vLLM's CPU worker without its C++ kernels. Attention passes its query on."""

from types import SimpleNamespace

import torch
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: F401


def nothing(*args, **kwargs):
    pass


torch.ops._C.init_cpu_memory_env = torch.ops._C.compute_slot_mapping_kernel_impl = nothing
torch.accelerator.synchronize = nothing
ops.cpu_attn_get_scheduler_metadata = ops.cpu_attn_reshape_and_cache = nothing
ops.cpu_attention_with_kv_cache = lambda query, output, **_: output.copy_(query)


class NoTransport:
    """In place of NCCL or CUDA IPC, which would bring new weights."""

    __init__ = nothing

    def parse_update_info(self, update_info):
        return SimpleNamespace(update_kind="dense")

    def __getattr__(self, name):
        return nothing


WeightTransferEngineFactory.register_engine("none", NoTransport)
