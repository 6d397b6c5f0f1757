"""Five steps of a job without torch, with something for each key of the rule format."""

from toy import data, layers, loop


def evaluate(split, batch):
    layers.Attention(training=False).forward(batch)


@loop.counts
def train_step(trainer, state):
    batch = trainer.fetch()
    for layer in (layers.Attention(), layers.LayerNorm()):
        layer.forward(batch)
    with loop.timer():
        loop.make_hook()()
    loop.walk(depth=2)
    loop.exported()
    loop.private()
    loop.report({"lr": 0.25, "sizes": [3, 5]})
    evaluate("valid", batch)
    trainer.update()
    state["step"] += 10


@loop.counts
def train_warm_up(trainer, state):
    pass


def train_unmarked(trainer, state):
    pass


def main():
    trainer, state = loop.Trainer(data.Shards()), {"step": 100}
    trainer.resume()
    for _ in range(5):
        train_warm_up(trainer, state)
        train_unmarked(trainer, state)
        train_step(trainer, state)


main()
