"""Step N launches N slow kernels in forward, 2N in backward and 3N in the optimizer.

The host runs ahead of them, so a window that did not wait for the GPU would hold other steps' too.
"""

import torch

STEPS = 9
CYCLES = 5_000_000


def spin(count):
    for _ in range(count):
        torch.cuda._sleep(CYCLES)


class Spin(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, step):
        context.step = step
        spin(step)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        spin(2 * context.step)
        return gradient, None


class Model(torch.nn.Linear):
    def forward(self, batch, step):
        return Spin.apply(super().forward(batch), step).sum()


class Optimizer(torch.optim.Optimizer):
    def step(self, number):
        spin(3 * number)


model, batch = Model(64, 64).cuda(), torch.ones(8, 64).cuda()
optimizer = Optimizer(model.parameters(), {})
for number in range(1, STEPS + 1):
    model(batch, number).backward()
    optimizer.step(number)
torch.cuda.synchronize()
print("finished")
