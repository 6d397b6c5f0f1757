domain: verl
rules:
  # The controller's stages. verl has one marked_timer for each kind of device.
  - target: &timers
      - verl.utils.profiler.nvtx_profile:marked_timer
      - verl.utils.profiler.performance:marked_timer
      - verl.utils.profiler.mstx_profile:marked_timer
    kind: context
    name: "{name}"
  - {target: *timers, kind: context, when: {name: gen}, name: gen, category: rollout}
  - {target: *timers, kind: context, when: {name: reward}, name: reward, category: reward}
  - {target: *timers, kind: context, when: {name: testing}, name: testing, category: evaluation}
  - target: *timers
    kind: context
    when: {name: update_weights}
    name: update_weights
    category: weight_sync
  - target: *timers
    kind: context
    when: {name: save_checkpoint}
    name: save_checkpoint
    category: checkpoint
  - {target: *timers, kind: context, when: {name: step}, enabled: false}

  # A worker group's calls, each named after its method.
  - target: verl.single_controller.ray.base:func_generator
    kind: factory

  # `@register` leaves this attribute.
  - target: verl.single_controller.base.worker:Worker.*
    exclude: ["*._query_*"]
    subclasses: true
    having: attrs_3141562937
  - target: verl.workers.engine_workers:ActorRolloutRefWorker.update_weights
    category: weight_sync
  # In the rollout engine's workers.
  - target: verl.workers.rollout.vllm_rollout.utils:vLLMColocateWorkerExtension.update_weights_from_ipc
    name: update_weights_from_ipc
    category: weight_sync
  - target: verl.workers.engine.base:BaseEngine.forward_backward_batch
    subclasses: true
    outermost: true
  - target: verl.workers.engine.base:BaseEngine.forward_step
    subclasses: true
    outermost: true
    category: forward
  - target: verl.workers.engine.base:BaseEngine.optimizer_step
    subclasses: true
    outermost: true
    category: optimizer
  - target: verl.workers.engine.base:BaseEngine.save_checkpoint
    subclasses: true
    outermost: true
    category: checkpoint

step:
  source: verl's global_steps
  priority: 500
  marks:
    # A worker takes several optimizer steps in one of the trainer's, and none of them counts.
    - target: verl.single_controller.base.worker:Worker.__init__
      on_call: claim
    # Nor do an engine's batches, also in the validation before step 1.
    - target:
        - verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer.__init__
        - verl.workers.rollout.sglang_rollout.async_sglang_server:SGLangHttpServer.__init__
      on_call: claim
    # The timer `step` cannot see the trainer, so its neighbours give the number.
    - target:
        - verl.trainer.ppo.v1.trainer_base:PPOTrainer.on_step_begin
        - verl.trainer.ppo.ray_trainer:RayPPOTrainer._start_profiling
      subclasses: true
      on_call: begin
      number: self.global_steps
    - target: *timers
      kind: context
      when: {name: step}
      on_return: end
