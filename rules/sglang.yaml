domain: sglang
rules:
  # The scheduler's loop spins while it has no requests.
  - target: sglang.srt.managers.scheduler:Scheduler.process_input_requests
    name: process_requests
    category: scheduling
    in_step: true
  - target: sglang.srt.managers.scheduler:Scheduler.get_next_batch_to_run
    name: schedule
    category: scheduling
    in_step: true
  - target: sglang.srt.managers.scheduler:Scheduler.process_batch_result
    name: process_batch_result
    category: scheduling
  - target: &batch sglang.srt.managers.scheduler:Scheduler.run_batch
    name: run_batch

  # The other modes, such as speculative decoding's, keep SGLang's names.
  - &forward
    target: sglang.srt.model_executor.model_runner:ModelRunner.forward
    name: "{forward_batch.forward_mode}"
    category: forward
    payload: forward_batch.input_ids.shape[0]
  - {<<: *forward, when: {forward_batch.forward_mode.name: EXTEND}, name: prefill}
  - {<<: *forward, when: {forward_batch.forward_mode.name: MIXED}, name: prefill+decode}
  - <<: *forward
    when: {forward_batch.forward_mode.name: DECODE}
    name: decode
    payload: forward_batch.batch_size
  - target: sglang.srt.model_executor.model_runner:ModelRunner.sample
    name: sample
    category: sampling
  # A module, whose time would count as `forward`.
  - target: sglang.srt.layers.sampler:Sampler.forward
    name: Sampler
    category: sampling
  - target:
      - sglang.srt.managers.scheduler_components.weight_updater:*Manager.update_weights_from_*
      # Where 0.5.12 has them, which verl pins.
      - sglang.srt.managers.scheduler_update_weights_mixin:*Mixin.update_weights_from_*
    name: update_weights
    category: weight_sync

step:
  source: SGLang's scheduler
  priority: 6
  serves_as: engine
  marks:
    - target: sglang.srt.managers.scheduler:Scheduler.__init__
      on_return: claim
    # Only `run_batch` shows that there is work, so a step holds the scheduling of the next.
    - {target: *batch, on_call: next, finished: self.forward_ct}
    - target: sglang.srt.managers.scheduler:Scheduler.on_idle
      on_call: end
    # A paused loop never reaches `on_idle`.
    - target: sglang.srt.managers.scheduler:Scheduler.pause_generation
      on_return: end
