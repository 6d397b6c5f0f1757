# Megatron-Core is megatron.core. Megatron-LM's loop, megatron.training, is in its wheel from 0.17.
domain: megatron
rules:
  - target: &schedules
      - megatron.core.pipeline_parallel.schedules:forward_backward_no_pipelining
      - megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_without_interleaving
      - megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_with_interleaving
  - target: megatron.core.pipeline_parallel.schedules:forward_step
    category: forward
    payload: current_microbatch
  - target: megatron.core.pipeline_parallel.schedules:backward_step
    category: backward
  # A method of P2PCommunicator, and a plain function in older releases.
  - target: "megatron.core.pipeline_parallel.p2p_communication:*_communicate"
    name: p2p
    category: communication
  - target:
      - megatron.core.distributed.finalize_model_grads:finalize_model_grads
      - megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.finish_grad_sync
    category: communication
  # With overlap, hooks call these during the forward and backward passes.
  - target: megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync
    name: start_grad_sync
    category: communication
  - target: megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_param_sync
    name: start_param_sync
    category: communication
  - target: megatron.core.optimizer.optimizer:MegatronOptimizer.step
    name: optimizer.step
    category: optimizer
    subclasses: true
    outermost: true
  - target: megatron.core.dist_checkpointing.serialization:save
    name: dist_checkpointing.save
    category: checkpoint

  - megatron.training.training:train_step
  - target: megatron.training.training:evaluate
    category: evaluation
  - target: megatron.training.checkpointing:save_checkpoint
    category: checkpoint

step:
  - source: Megatron-LM's iteration
    priority: 30
    marks:
      - target: megatron.training.training:setup_model_and_optimizer
        on_call: claim
      # Not every release passes the count to train_step. This call shows where a job starts.
      - target: megatron.training.one_logger_utils:on_train_start
        on_call: claim
        finished: iteration
      # A skipped iteration, for one, never reaches the last mark.
      - target: &iterations
          - megatron.training.training:train_step
          - megatron.training.training:dummy_train_step
        on_call: end
      - target: *iterations
        on_call: begin
      - target: megatron.training.training:checkpoint_and_decide_exit
        on_return: end
        finished: iteration
  # One of its steps may be several of torch's, or none after an overflow.
  - source: Megatron's optimizer
    priority: 25
    marks:
      - target: megatron.core.optimizer.optimizer:MegatronOptimizer.__init__
        on_return: arm
      - target: megatron.core.optimizer.optimizer:MegatronOptimizer.step
        subclasses: true
        outermost: true
        on_call: begin
        on_return: next
  # A job with no optimizer at all, such as a benchmark.
  - source: Megatron's schedule
    priority: 5
    marks:
      - target: *schedules
        when: {forward_only: false}
        on_call: begin
        on_return: end
