"""Lets SGLang's CUDA wheel run on a CPU: its kernel and image packages become mocks."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", SGLANG_CPU_OMP_THREADS_BIND="0|0"
)

import transformers.processing_utils  # noqa: F401  (while it can still see that torchvision is absent)

_ABSENT = "torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess"


class Mocks:
    def find_spec(self, name, path=None, target=None):
        is_absent = name in _ABSENT or name.partition(".")[0] in _ABSENT
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Mocks())
