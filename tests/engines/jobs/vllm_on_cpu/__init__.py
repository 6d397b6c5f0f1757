"""Lets vLLM's CUDA wheel run on a CPU. vLLM finds this as a platform plugin, in every process."""

import gc


def platform():
    gc.disable()  # Collections would take much of the time to start.
    return f"{__name__}.device.Platform"


def register_model():
    """Given only its name, vLLM would start another Python to look at the class."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
