"""Model code for `same_with_torch.py`. The rules patch all of it."""

import functools

import torch
from torch import nn


def activation(x):
    return torch.relu(x) + 1


def _make_scale(enclosed):
    def scale(x):
        return enclosed(x) * 2

    return scale


scale = _make_scale(activation)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, shift: float = 0.5):
        return activation(self.linear(x)) + shift


class Heir(Block):
    def forward(self, x):
        return super().forward(x).tanh()


class Broken(Block):
    def forward(self, x):
        x = self.linear(x)
        torch._dynamo.graph_break()
        return activation(x).sin()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Box:
    def __init__(self, x):
        self.x = x

    def get(self):
        return self.x.cos() * cached_factor()


@functools.lru_cache
def cached_factor():
    return 2


def made_inside(x):
    return Square.apply(Box(x).get())


class Samples(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(torch.full((4,), float(index)))


SAMPLES = Samples(activation)

# More distinct functions than dynamo will recompile one code object for.
for _index in range(12):
    exec(f"def shift_{_index}(x): return x + {_index}")
