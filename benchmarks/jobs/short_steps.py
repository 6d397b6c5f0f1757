"""`short_steps.py FILE [traceml]` writes the CPU seconds of a 1 ms step, over all its threads."""

import contextlib
import functools
import sys
import time
from pathlib import Path

import torch

WARM_UP, STEPS = 500, 5000

model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
around_step = contextlib.nullcontext
if "traceml" in sys.argv:
    import traceml_ai

    traceml_ai.init(mode="auto")
    around_step = functools.partial(traceml_ai.trace_step, model)
optimizer = torch.optim.AdamW(model.parameters())
samples = torch.randn(1, 128).expand(32 * (WARM_UP + STEPS), 128)
for step, batch in enumerate(torch.utils.data.DataLoader(samples, batch_size=32)):
    if step == WARM_UP:
        start = time.process_time()
    with around_step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
Path(sys.argv[1]).write_text(str((time.process_time() - start) / STEPS))
