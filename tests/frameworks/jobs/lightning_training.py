"""Five steps. An epoch has five batches, so every third step has one micro-batch and not two."""

import os
import sys

import lightning.fabric
import lightning.pytorch
import lightning_fabric
import pytorch_lightning
import torch
from scenarios import join_group, main, report, witness
from torch.utils.data import DataLoader, IterableDataset


def batches(count, **options):
    data = torch.randn(2 * count, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(data, batch_size=2, **options)


class Regression:
    def __init__(self, name=None):
        super().__init__()
        self.name = name
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        return witness(self.global_step + 1, self.layer(batch).square().sum())

    def validation_step(self, batch, index):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_fit_end(self):
        if self.name:
            report(self.name, self.global_rank)


class Model(Regression, lightning.pytorch.LightningModule):
    pass


class OldNameModel(Regression, pytorch_lightning.LightningModule):
    pass


class Adversarial(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        step = self.global_step + 2
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(witness(step, self.layer(batch).square().sum()))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters()) for _ in range(2)]


def trainer(package=lightning.pytorch, saves_to=None, **options):
    saving = package.callbacks.ModelCheckpoint(saves_to, "{step}", every_n_train_steps=3)
    defaults = {"max_steps": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    return package.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(saves_to),
        callbacks=[saving] if saves_to else [],
        **{**defaults, **options},
    )


def single():
    trainer(saves_to="single").fit(Model(), batches(5), batches(2))


def old_name():
    trainer(pytorch_lightning, "old_name").fit(OldNameModel(), batches(5), batches(2))


def resumed():
    trainer().fit(Model(), batches(5), batches(2), ckpt_path="single/step=3.ckpt")


def streamed():
    """With no length to go by, Lightning fetches one batch ahead."""

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(batches(5).dataset)

    trainer().fit(Model(), DataLoader(Stream(), batch_size=2, num_workers=1))


def two_optimizers():
    options = {"max_steps": 6, "accumulate_grad_batches": 1, "gradient_clip_val": None}
    trainer(**options).fit(Adversarial(), batches(5))


def tuned_with(package, base):
    class Tuned(base):
        lr, batch_size, is_trial = 0.001, 2, True

        def training_step(self, batch, index):
            loss = self.layer(batch).square().sum()
            return loss if self.is_trial else witness(self.global_step + 1, loss)

        def train_dataloader(self):
            return batches(10)

        val_dataloader = train_dataloader

    model, fitter = Tuned(), trainer(package, default_root_dir=package.__name__)
    tuner = package.tuner.Tuner(fitter)
    tuner.scale_batch_size(model, max_trials=2)
    tuner.lr_find(model, num_training=6, update_attr=False)
    model.is_trial = False
    fitter.fit(model)


def tuned():
    tuned_with(lightning.pytorch, Model)


def old_name_tuned():
    tuned_with(pytorch_lightning, OldNameModel)


def on_two_ranks(strategy):
    trainer(strategy=strategy, devices=2).fit(Model(strategy), batches(10), batches(2))


def ddp():
    on_two_ranks("ddp")


def ddp_spawn():
    on_two_ranks("ddp_spawn")


def ddp_fork():
    on_two_ranks("ddp_fork")


def over_deepspeed():
    from deepspeed_on_cpu import config

    class OnCpu(lightning.pytorch.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):  # Its own refuses any device but CUDA's.
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    join_group("over_deepspeed")
    settings = config(2)
    del settings["gradient_accumulation_steps"]
    trainer(strategy=OnCpu(config=settings), devices=1).fit(Model(), batches(6))


def with_fabric(package):
    fabric = package.Fabric(accelerator="cpu", devices=1)
    layer = torch.nn.Linear(4, 1)
    optimizers = torch.optim.AdamW([layer.weight]), torch.optim.SGD([layer.bias])
    model, optimizer, for_bias = fabric.setup(layer, *optimizers)
    for index, batch in enumerate(fabric.setup_dataloaders(batches(10))):
        fabric.backward(witness(index // 2 + 1, model(batch).square().sum()))
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            for_bias.step()
            model.zero_grad()
        if index == 4:
            fabric.save("fabric.ckpt", {"model": model})
            fabric.load("fabric.ckpt", {"model": model})


def fabric():
    with_fabric(lightning.fabric)


def fabric_over_deepspeed():
    from deepspeed_on_cpu import config

    class OnCpu(lightning.fabric.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self._set_world_ranks()
            self._init_deepspeed_distributed()

    join_group("fabric_over_deepspeed")
    strategy = OnCpu(config=config(2, gradient_accumulation_steps=1))
    fabric = lightning.fabric.Fabric(accelerator="cpu", devices=1, strategy=strategy)
    fabric.launch()
    layer = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(layer, torch.optim.AdamW(layer.parameters()))
    for step, batch in enumerate(fabric.setup_dataloaders(batches(5)), start=1):
        fabric.backward(witness(step, model(batch).square().sum()))
        optimizer.step()
    return {"global_steps": strategy.model.global_steps}


def old_name_fabric():
    with_fabric(lightning_fabric)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:  # `ddp` runs this command again for its second rank.
        sys.argv[1:] = ["ddp"]
    main(
        *(single, old_name, resumed, streamed, two_optimizers, over_deepspeed),
        *(ddp, ddp_spawn, ddp_fork, fabric, old_name_fabric, fabric_over_deepspeed),
        *(tuned, old_name_tuned),
    )
