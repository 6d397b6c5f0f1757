"""Five steps. An epoch has five batches, so every third step has one micro-batch and not two."""

import os

import accelerate
import torch
from scenarios import join_group, main, witness
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Model(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": (super().forward(features) - labels).square().mean()}


class WitnessTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        return witness(self.state.global_step + 1, loss) if model.training else loss


def samples(batches):
    return [{"features": row, "labels": row[:1]} for row in torch.randn(2 * batches * RANKS, 4)]


def trainer(folder, **options):
    defaults = {"save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}
    arguments = TrainingArguments(
        folder,
        max_steps=5,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        report_to="none",
        disable_tqdm=True,
        **{"use_cpu": True, **defaults, **options},
    )
    return WitnessTrainer(Model(4, 1), arguments, train_dataset=samples(5), eval_dataset=samples(2))


def fresh():
    if RANKS > 1:
        join_group("fresh")
    trainer("fresh").train()


def resumed():
    trainer("resumed").train(resume_from_checkpoint="fresh/checkpoint-3")


def alone_with_deepspeed(name):
    """Returns its settings. Accelerate starts no process group for DeepSpeed on a CPU."""
    from deepspeed_on_cpu import config

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", ACCELERATE_USE_DEEPSPEED="true")
    join_group(name)
    return config(2, fp16={"enabled": False})


def over_deepspeed():
    settings = alone_with_deepspeed("over_deepspeed")
    trainer("over_deepspeed", deepspeed=settings, use_cpu=False, eval_on_start=False).train()


def with_accelerate(name, **options):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, **options)
    layer = Model(4, 1)
    model, optimizer, loader = accelerator.prepare(
        layer, torch.optim.AdamW(layer.parameters()), DataLoader(samples(10), batch_size=2)
    )
    for index, batch in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(witness(index // 2 + 1, model(**batch)["loss"]))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if index == 5:
            accelerator.save_state(name)
            accelerator.load_state(name)


def two_optimizers():
    accelerator, layer = accelerate.Accelerator(cpu=True), Model(4, 1)
    model, loader, *optimizers = accelerator.prepare(
        *(layer, DataLoader(samples(5), batch_size=2)),
        *(torch.optim.AdamW([layer.weight]), torch.optim.SGD([layer.bias])),
    )
    for step, batch in enumerate(loader, start=1):
        accelerator.backward(witness(step, model(**batch)["loss"]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def accelerated():
    with_accelerate("accelerated", cpu=True)


def dispatched():
    loading = accelerate.DataLoaderConfiguration(dispatch_batches=True)
    with_accelerate("dispatched", cpu=True, dataloader_config=loading)


def accelerated_deepspeed():
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=alone_with_deepspeed("accelerated_deepspeed"))
    with_accelerate("accelerated_deepspeed", deepspeed_plugin=plugin)


if __name__ == "__main__":
    main(
        two_optimizers,
        fresh,
        resumed,
        over_deepspeed,
        accelerated,
        dispatched,
        accelerated_deepspeed,
    )
