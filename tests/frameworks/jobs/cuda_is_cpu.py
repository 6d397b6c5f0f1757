"""A stand-in for CUDA, which Megatron names throughout: whatever asks for it gets the CPU."""

import contextlib

import torch


class _Redirect(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass


def install():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    _Redirect().__enter__()
