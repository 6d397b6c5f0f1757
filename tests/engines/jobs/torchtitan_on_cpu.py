"""Stand-ins with which torchtitan runs on a CPU, and on an older torch than it is made for."""

from unittest.mock import MagicMock

import torch.distributed.fsdp as fsdp
import torch.distributed.pipelining as pipelining
from torch import distributed


class Policy(fsdp.MixedPrecisionPolicy):
    def __init__(self, param_dtype_override_fn=None, **options):
        super().__init__(**options)


fsdp.MixedPrecisionPolicy = Policy
distributed.set_timeout = lambda *_: None
pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None


def replace_device():
    """Before the rest of torchtitan is imported, which takes both by name."""
    from torchtitan.tools import utils

    device = MagicMock()
    device.device_count.return_value, device.current_device.return_value = 1, 0
    device.get_device_name.return_value, device.memory_stats.return_value = "cpu", {}
    device.get_device_properties.return_value.total_memory = 2**30
    utils.device_type, utils.device_module = "cpu", device


def replace_attention_kernel():
    from torchtitan.models.common.attention.attention import VarlenInnerAttention

    # It finds the inputs' shardings by these names.
    VarlenInnerAttention.forward = lambda self, q_THK, k_THK, v_THV, **_: q_THK + k_THK + v_THV


replace_device()
replace_attention_kernel()
