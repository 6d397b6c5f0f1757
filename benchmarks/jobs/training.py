"""One step of the example's transformer."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import train

torch.manual_seed(0)
model = train.Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


class Trainer:
    """Has what a step rule, or a framework's marks, can name."""

    def __init__(self):
        self.global_step, self.optimizers = 0, [optimizer]
        self.set_batch_size(8)

    def set_batch_size(self, size):
        self.batch_size = size
        self.batches = iter(torch.utils.data.DataLoader(train.Repeats(), batch_size=size))

    def advance(self):
        optimizer.zero_grad()
        tokens, targets = next(self.batches)
        train.compute_loss(model(tokens), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        self.global_step += 1

    def on_advance_end(self):
        pass


trainer = Trainer()


def step():
    trainer.advance()
    trainer.on_advance_end()
