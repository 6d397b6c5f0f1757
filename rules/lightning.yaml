# The two spellings of each package are separate copies of its code.
domain: lightning
rules:
  - target:
      - lightning.pytorch.loops.fetchers:_DataFetcher.__next__
      - pytorch_lightning.loops.fetchers:_DataFetcher.__next__
    name: fetch
    category: data
  - target:
      - lightning.pytorch.strategies.strategy:Strategy.batch_to_device
      - pytorch_lightning.strategies.strategy:Strategy.batch_to_device
    name: batch_to_device
    category: data
    subclasses: true
    outermost: true
  - target:
      - lightning.pytorch.strategies.strategy:Strategy.training_step
      - pytorch_lightning.strategies.strategy:Strategy.training_step
    name: training_step
    category: forward
    subclasses: true
    outermost: true
  - target:
      - lightning.pytorch.strategies.strategy:Strategy.backward
      - pytorch_lightning.strategies.strategy:Strategy.backward
    name: backward
    category: backward
    subclasses: true
    outermost: true
  # The last micro-batch's training_step and backward run inside it, as its closure.
  - target:
      - lightning.pytorch.strategies.strategy:Strategy.optimizer_step
      - pytorch_lightning.strategies.strategy:Strategy.optimizer_step
    name: optimizer_step
    category: optimizer
    subclasses: true
    outermost: true
  - target:
      - lightning.pytorch.core.module:LightningModule.clip_gradients
      - pytorch_lightning.core.module:LightningModule.clip_gradients
    name: clip_gradients
    category: optimizer
  - target:
      - lightning.pytorch.loops.evaluation_loop:_EvaluationLoop.run
      - pytorch_lightning.loops.evaluation_loop:_EvaluationLoop.run
    name: evaluation
    category: evaluation
  - target:
      - lightning.pytorch.trainer.trainer:Trainer.save_checkpoint
      - pytorch_lightning.trainer.trainer:Trainer.save_checkpoint
    name: save_checkpoint
    category: checkpoint

  - target:
      - lightning.fabric.wrappers:_FabricDataLoader.__iter__
      - lightning_fabric.wrappers:_FabricDataLoader.__iter__
    name: Fabric.fetch
    category: data
  - target:
      - lightning.fabric.wrappers:_FabricModule.forward
      - lightning_fabric.wrappers:_FabricModule.forward
    name: Fabric.forward
    category: forward
  - target:
      - lightning.fabric.fabric:Fabric.backward
      - lightning_fabric.fabric:Fabric.backward
    category: backward
  - target:
      - lightning.fabric.fabric:Fabric.clip_gradients
      - lightning_fabric.fabric:Fabric.clip_gradients
    category: optimizer
  - target: &fabric_step
      - lightning.fabric.wrappers:_FabricOptimizer.step
      - lightning_fabric.wrappers:_FabricOptimizer.step
    name: Fabric.optimizer_step
    category: optimizer
  - target:
      - lightning.fabric.fabric:Fabric.save
      - lightning_fabric.fabric:Fabric.save
      - lightning.fabric.fabric:Fabric.load
      - lightning_fabric.fabric:Fabric.load
    category: checkpoint

step:
  - source: Lightning's global_step
    priority: 50
    marks:
      # Not `fit`, which a spawned rank never calls.
      - target:
          - lightning.pytorch.trainer.trainer:Trainer._fit_impl
          - pytorch_lightning.trainer.trainer:Trainer._fit_impl
        on_call: claim
      # An epoch's start launches the loader's workers, and may fetch its first batch.
      - target:
          - lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop.on_run_start
          - pytorch_lightning.loops.training_epoch_loop:_TrainingEpochLoop.on_run_start
          - lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop.advance
          - pytorch_lightning.loops.training_epoch_loop:_TrainingEpochLoop.advance
        on_call: begin
        finished: self.global_step
        stride: self.trainer.optimizers
      - target:
          - lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end
          - pytorch_lightning.loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end
        on_return: end
        finished: self.global_step
      # The tuner trains for a while, and then puts the weights and the counter back.
      - target:
          - lightning.pytorch.tuner.lr_finder:_lr_find
          - pytorch_lightning.tuner.lr_finder:_lr_find
          - lightning.pytorch.tuner.batch_size_scaling:_scale_batch_size
          - pytorch_lightning.tuner.batch_size_scaling:_scale_batch_size
        on_call: pause
  # Fabric has no counter. This takes over from the torch optimizer, to end steps further out, and
  # from DeepSpeed, whose counter stands still: Fabric steps its optimizer and not its engine.
  - source: Fabric's optimizer
    priority: 22
    marks:
      - target: *fabric_step
        outermost: true
        on_call: update
