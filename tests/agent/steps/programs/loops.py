"""Training loops of seeded shapes, each under an `install()` of its own.

`turn(n)` is called just before every backward pass and update, with the loop's own counter.
"""

import io
import json
import os
import random
import sys
from pathlib import Path

import torch
import torch._dynamo  # Each child's first optimizer would import it.
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import autonvtx

TURNS = 7
STYLES = ("plain", "scaler", "closure", "in backward", "partly in backward", "by hand")


calls = []


def turn(number):
    calls.append(number)
    with autonvtx.annotate("turn", payload=number):
        pass


def shape_of(seed):
    choose = random.Random(seed).choice
    style = STYLES[seed % len(STYLES)]
    return {
        "style": style,
        "optimizers": choose([1, 2, 3]),
        "micro_batches": choose([1, 2, 3]) if style in ("plain", "scaler", "closure") else 1,
        # The last optimizer steps only in odd turns, before or after the others.
        "skips": choose([None, None, "first", "last"]),
        "loader": choose([True, False]),
        "evaluates": choose([True, False]),
        "saves": choose([None, "torch", "state dict"]),
        "warm_up_passes": 0 if style == "by hand" else choose([0, 0, 1, 4, 9]),
    }


def train(style, optimizers, micro_batches, skips, loader, evaluates, saves, warm_up_passes):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    for _ in range(warm_up_passes):
        model(torch.ones(4)).sum().backward()
    model.zero_grad()
    number, hooked = 0, []

    def update_in_backward(parameter):
        optimizer = torch.optim.SGD([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _: (turn(number), optimizer.step())[1])

    if "in backward" in style:
        hooked = list(model.parameters() if style == "in backward" else model[3].parameters())
    for parameter in hooked:
        update_in_backward(parameter)
    count = 0 if style in ("in backward", "by hand") else optimizers
    updaters = [torch.optim.SGD(model[at].parameters()) for at in range(count)]
    scaler = torch.amp.GradScaler("cpu", enabled=style == "scaler")
    data = torch.ones(TURNS * micro_batches, 4)
    batches = iter(torch.utils.data.DataLoader(data) if loader else data)

    def gradients():
        for _ in range(micro_batches):
            loss = model(next(batches)).sum() * (float("inf") if number == 4 else 1)
            turn(number)
            scaler.scale(loss).backward()

    for number in range(1, TURNS + 1):
        if saves == "state dict" and updaters:
            get_state_dict(model, updaters)
        due = updaters[:-1] if skips and count > 1 and number % 2 == 0 else updaters
        if style != "closure":
            gradients()
        for at, optimizer in enumerate(reversed(due) if skips == "first" else due):
            if at or style != "closure":
                turn(number)
            if style == "closure":
                optimizer.step(None if at else gradients)
            else:
                scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        if evaluates and number % 3 == 1:
            with torch.no_grad():
                model(torch.ones(4))
        if saves == "torch":
            torch.save(model.state_dict(), io.BytesIO())


for seed in range(int(sys.argv[1])):
    first = random.Random(seed).randint(1, TURNS - 2)
    print(json.dumps([first, shape_of(seed)]), flush=True)
    if not os.fork():  # A process that has had an optimizer would not count backward passes.
        autonvtx.install(out=str(seed), steps=f"{first}-{first + 2}")
        train(**shape_of(seed))
        autonvtx.uninstall()
        Path(f"{seed}.json").write_text(json.dumps(calls))
        os._exit(0)
    assert os.wait()[1] == 0
