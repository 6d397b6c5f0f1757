"""Five steps of two micro-batches, on two ranks."""

import deepspeed
import torch
import torch._inductor.compile_fx  # ZeRO imports it, which each fork would do anew.
from deepspeed.pipe import PipelineModule
from deepspeed_on_cpu import config
from scenarios import join_group, main, witness
from torch import nn
from torch.utils.data import DataLoader

ADAM = {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}}


def connect(name):
    join_group(name)
    deepspeed.init_distributed("gloo")


def engine_for(stage, model=None, **more):
    model = model or nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    settings = config(stage, optimizer=ADAM, **more)
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[
        0
    ]


def train(engine, folder=None, also=None):
    # Three batches to an epoch, so that steps span epochs.
    loader = DataLoader(torch.randn(2, 6, 8)[engine.global_rank], batch_size=2)
    while True:
        for batch in loader:
            before = engine.global_steps
            engine.backward(witness(before + 1, engine(batch).square().sum()))
            if also:
                also(batch)
            engine.step()
            if folder and (before, engine.global_steps) == (2, 3):
                engine.save_checkpoint(folder)
                engine.load_checkpoint(folder)
            if engine.global_steps == 5:
                return


def zero1():
    connect("zero1")
    train(engine_for(1), "zero1")


def zero2():
    connect("zero2")
    train(engine_for(2), "zero2")


def zero3():
    connect("zero3")
    train(engine_for(3))


def resumed():
    """From step 3, beside a teacher that is made last and has no optimizer."""
    connect("resumed")
    engine = engine_for(2)
    engine.load_checkpoint("zero2")
    teacher = deepspeed.initialize(model=nn.Linear(8, 8), config=config(0))[0]
    train(engine, also=teacher)


def two_engines():
    """The critic has a counter too, which falls behind."""
    connect("two_engines")
    actor, critic = engine_for(1), engine_for(1, gradient_accumulation_steps=4)

    def train_critic(batch):
        critic.backward(critic(batch).sum())
        critic.step()

    train(actor, also=train_critic)


def pipeline():
    connect("pipeline")

    class Stage(nn.Linear):
        def forward(self, batch):
            output = super().forward(batch)
            if self.training:
                witness(engine.global_steps + 1, output.sum())
            return output

    stages = PipelineModule([Stage(8, 8), Stage(8, 8)], num_stages=2, loss_fn=nn.MSELoss())
    engine = engine_for(0, stages)
    data = iter([(torch.randn(2, 8), torch.randn(2, 8)) for _ in range(12)])
    for step in range(1, 6):
        engine.train_batch(data)
        if step == 3:
            engine.eval_batch(data)


def on_another_vendor(name, has_domains):
    """The real CPU accelerator, but for the range calls, which it ignores."""
    connect(name)
    calls, accelerator = [], deepspeed.get_accelerator()
    accelerator.supports_nvtx_domain = has_domains
    if has_domains:
        accelerator.range_push = lambda text, domain=None, category=None: calls.append(
            (domain, text, category)
        )
        accelerator.range_pop = lambda domain=None: calls.append((domain, None, None))
    else:
        accelerator.range_push = lambda text: calls.append((None, text, None))
        accelerator.range_pop = lambda: calls.append((None, None, None))
    train(engine_for(1))
    return {"calls": calls}


def with_domains():
    return on_another_vendor("with_domains", True)


def without_domains():
    return on_another_vendor("without_domains", False)


if __name__ == "__main__":
    main(zero1, zero2, zero3, resumed, two_engines, pipeline, with_domains, without_domains)
