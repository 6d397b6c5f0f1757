domain: vllm
rules:
  - {target: "vllm.v1.core.sched.scheduler:Scheduler.schedule", name: schedule, category: scheduling}
  - target: vllm.v1.core.sched.scheduler:Scheduler.update_from_output
    name: update_from_output
    category: scheduling
  - target:
      - vllm.v1.engine.core:EngineCoreProc._handle_inputs_while_waiting
      - vllm.v1.executor.multiproc_executor:FutureWrapper.result
      - vllm.v1.executor.uniproc_executor:AsyncOutputFuture.result
    name: wait_for_output
    category: waiting

  # `prefill`, `decode` or `prefill+decode`, which agent/integrations/vllm.py works out.
  - target: &batch vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model
    name: "{scheduler_output._autonvtx_kind}"
    category: forward
    payload: scheduler_output.total_num_scheduled_tokens
  # It only tells the workers which requests have finished.
  - target: *batch
    when: &empty {scheduler_output.total_num_scheduled_tokens: 0}
    name: empty_batch
    category: scheduling
  # One for each of vLLM's two model runners.
  - target:
      - vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner._prepare_inputs
    name: prepare_inputs
    in_step: true
  - target: &sample vllm.v1.worker.gpu_worker:Worker.sample_tokens
    name: sample
    category: sampling
    in_step: true
  # The first runner's is a module, whose time would count as `forward`.
  - target: vllm.v1.sample.sampler:Sampler.forward
    name: Sampler
    category: sampling
    in_step: true
  - target:
      - vllm.v1.worker.gpu_worker:Worker.start_weight_update
      - vllm.v1.worker.gpu_worker:Worker.update_weights
      - vllm.v1.worker.gpu_worker:Worker.finish_weight_update
      - vllm.v1.worker.gpu_worker:Worker.reload_weights
    category: weight_sync

step:
  - source: vLLM's scheduler
    priority: 6
    serves_as: engine
    marks:
      - target: vllm.v1.engine.core:EngineCore.__init__
        on_return: claim
      - target: vllm.v1.core.sched.scheduler:Scheduler.schedule
        on_call: begin
        finished: self.current_step
      - target:
          - vllm.v1.engine.core:EngineCore.step
          - vllm.v1.engine.core:EngineCore.step_with_batch_queue
        on_return: end
        finished: self.scheduler.current_step
  # A worker has no counter, but gets one call for each `schedule`. Warm-up bypasses the wrapper.
  - source: vLLM's worker
    priority: 5
    serves_as: engine_worker
    marks:
      - target: vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model
        subclasses: true
        on_return: claim
      # `next`, so that a batch whose end we miss cannot shift the later numbers.
      - {target: *batch, on_call: next}
      - {target: *sample, on_return: end}
      # These are never sampled.
      - {target: *batch, when: *empty, on_return: end}
      - {target: *batch, when: {self.vllm_config.model_config.runner_type: pooling}, on_return: end}
