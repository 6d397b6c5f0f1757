domain: deepspeed
rules:
  - target:
      - deepspeed.runtime.engine:DeepSpeedEngine.forward
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_forward_pass
    category: forward
  - target:
      - deepspeed.runtime.engine:DeepSpeedEngine.backward
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_backward_pass
    category: backward
  - target:
      - deepspeed.runtime.engine:DeepSpeedEngine.step
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_optimizer_step
      - deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.step
      - deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.step
    category: optimizer
  - target:
      - deepspeed.runtime.engine:DeepSpeedEngine.allreduce_gradients
      - deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.reduce_ipg_grads
      - deepspeed.runtime.utils:all_gather_dp_groups
      - deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue
      - deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator.fetch_sub_module
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_send_activations
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_recv_activations
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_send_grads
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_recv_grads
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_reduce_grads
      - deepspeed.runtime.pipe.engine:PipelineEngine._exec_reduce_tied_grads
    category: communication
  - target: deepspeed.runtime.pipe.engine:PipelineEngine._exec_load_micro_batch
    category: data
  - deepspeed.runtime.pipe.engine:PipelineEngine.train_batch
  - target: deepspeed.runtime.pipe.engine:PipelineEngine.eval_batch
    category: evaluation
  - target:
      - deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint
      - deepspeed.runtime.engine:DeepSpeedEngine.load_checkpoint
    category: checkpoint

step:
  source: DeepSpeed's global_steps
  priority: 20
  marks:
    # Not __init__: an engine with no optimizer, such as a teacher's, has no steps to count.
    - target: deepspeed.runtime.engine:DeepSpeedEngine._configure_optimizer
      on_call: claim
      on_return: arm
      finished: self.global_steps
    # Again only for an engine with an optimizer.
    - target: deepspeed.runtime.engine:DeepSpeedEngine.load_checkpoint
      when: {self.optimizer.param_groups.__class__.__name__: list}
      on_return: arm
      finished: self.global_steps
    # It is called for every micro-batch, and moves the counter for the last.
    - target: deepspeed.runtime.engine:DeepSpeedEngine.step
      on_return: next
      finished: self.global_steps
    - target: deepspeed.runtime.pipe.engine:PipelineEngine.train_batch
      on_call: begin
      on_return: end
      finished: self.global_steps
