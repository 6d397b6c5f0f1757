domain: torchtitan
# Those have no engine, and the torch optimizer counts for them. Not `>=0.4`: a checkout is 0.0.0.
requires: "torchtitan!=0.1.*,!=0.2.*,!=0.3.*"
rules:
  - target: torchtitan.trainer:Trainer.microbatch_generator
    name: fetch
    category: data
    subclasses: true
    outermost: true
  - target: torchtitan.training_engine:TrainingEngine._preprocess_microbatch_group
    name: prepare_inputs
    category: data
  - target: torchtitan.training_engine:TrainingEngine.forward_backward
    name: forward_backward
  - target: torchtitan.components.loss:BaseLoss.__call__
    name: loss
    category: forward
    subclasses: true
    outermost: true
  - target: torchtitan.training_engine:TrainingEngine.optim_step
    name: optim_step
    category: optimizer
  # Both are called in every step, and return at once unless a checkpoint is due or under way.
  - target: torchtitan.training_engine:TrainingEngine.save_checkpoint
    name: save_checkpoint
    category: checkpoint
  - target: torchtitan.components.checkpointer.base:BaseCheckpointManager.maybe_wait_for_staging
    name: wait_for_staging
    category: checkpoint
  - target: torchtitan.components.validator:BaseValidator.validate
    name: validate
    category: evaluation
    subclasses: true
    outermost: true

step:
  source: torchtitan's step
  priority: 40
  marks:
    - target: torchtitan.trainer:Trainer.train
      on_call: claim
    # Not `begin`: in a loop of the user's own, nothing else ends the step before.
    - target: torchtitan.trainer:Trainer.train_step
      subclasses: true
      outermost: true
      on_call: next
      finished: self.engine.num_completed_steps
    # For a trainer of another class, such as the one for RL, that drives the same engine.
    - target: torchtitan.training_engine:TrainingEngine.forward_backward
      on_call: next
      finished: self.num_completed_steps
    # Before the call, in which torchtitan's own profiler stops and writes its trace.
    - target: torchtitan.training_engine:TrainingEngine.step_profiler
      on_call: end
      finished: self.num_completed_steps
