# The Trainer, `generate`, and Accelerate with or without them.
domain: transformers
rules:
  - target: transformers.trainer:Trainer.get_batch_samples
    name: get_batch_samples
    category: data
    subclasses: true
    outermost: true
  - target: transformers.trainer:Trainer._prepare_inputs
    name: prepare_inputs
    category: data
  - target: transformers.trainer:Trainer.training_step
    name: training_step
    subclasses: true
    outermost: true
  - target: transformers.trainer:Trainer.compute_loss
    name: compute_loss
    category: forward
    subclasses: true
    outermost: true
  - target: transformers.trainer:Trainer.evaluate
    name: evaluate
    category: evaluation
    subclasses: true
    outermost: true
  - target: transformers.trainer:Trainer._save_checkpoint
    name: save_checkpoint
    category: checkpoint
  - target: transformers.trainer:Trainer.save_model
    name: save_model
    category: checkpoint

  # Whisper's and others' own `generate` call this one many times. A script's class is left alone,
  # for the reason given at `tokenize`.
  - target: transformers.generation.utils:GenerationMixin.generate
    subclasses: true
    exclude: ["__main__:*"]
    outermost: true
    name: generate
  # These loops choose tokens inline, so `sampling` is what the ranges inside them leave over.
  - &sample
    target: transformers.generation.utils:GenerationMixin._sample
    name: sample
    category: sampling
  - &beam_search
    target: transformers.generation.utils:GenerationMixin._beam_search
    name: beam_search
    category: sampling
  # Earlier releases have no `_prefill`, and their first pass would be taken for a decode.
  - {<<: *sample, requires: transformers>=5, each_pass: decode}
  - {<<: *beam_search, requires: transformers>=5, each_pass: decode}
  - target: transformers.generation.utils:GenerationMixin._assisted_decoding
    name: assisted_decoding
    category: sampling
    each_pass: verify
  - target: transformers.generation.utils:GenerationMixin._prefill
    name: prefill
    category: forward
    payload: input_ids.shape[1]
    each_pass: prefill
  - target: transformers.generation.utils:GenerationMixin.prepare_inputs_for_generation
    name: prepare_forward
    category: forward
  # With a static cache the loops call this in the model's place, and torch's range is compiled away.
  - target: transformers.modeling_utils:PreTrainedModel.get_compiled_call
    kind: factory
    name: compiled_forward
    category: forward
    outermost: true

  # Not with `subclasses`: datasets hashes a script's own class by its code, for its cache's keys.
  - target:
      - transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__
      - transformers.tokenization_utils_base:PreTrainedTokenizerBase.encode
    name: tokenize
    category: data
  - target:
      - transformers.modeling_utils:PreTrainedModel.save_pretrained
      - transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained
    category: checkpoint

  - target:
      - accelerate.data_loader:DataLoaderShard.__iter__
      - accelerate.data_loader:DataLoaderDispatcher.__iter__
    name: fetch
    category: data
  - target: accelerate.accelerator:Accelerator.backward
    category: backward
  # There it also takes the engine's step. The deepspeed pack has a range for each part.
  - target: accelerate.accelerator:Accelerator.backward
    when: {self.distributed_type: DEEPSPEED}
    enabled: false
  - target:
      - accelerate.accelerator:Accelerator.clip_grad_norm_
      - accelerate.optimizer:AcceleratedOptimizer.step
    category: optimizer
  - target:
      - accelerate.accelerator:Accelerator.save_state
      - accelerate.accelerator:Accelerator.load_state
    category: checkpoint

step:
  - source: the Trainer's global_step
    priority: 40
    marks:
      - target: transformers.trainer:Trainer.train
        on_call: claim
      - target: transformers.trainer:Trainer.get_batch_samples
        subclasses: true
        on_call: begin
        finished: self.state.global_step
      # Before 4.46 there is nothing earlier.
      - target: transformers.trainer_callback:CallbackHandler.on_step_begin
        on_call: begin
        finished: state.global_step
      - target: transformers.trainer:Trainer._maybe_log_save_evaluate
        subclasses: true
        on_return: end
        finished: self.state.global_step
  # Accelerate has no counter. This takes over from the torch optimizer, to end steps further out.
  - source: Accelerate's optimizer
    priority: 15
    marks:
      - target: accelerate.optimizer:AcceleratedOptimizer.step
        when: {self.gradient_state.sync_gradients: true}
        outermost: true
        on_call: update
  # A job that trains nothing. This is a guess, which even backward passes overrule.
  - source: calls of generate
    priority: -1
    marks:
      - target: transformers.generation.utils:GenerationMixin.generate
        subclasses: true
        exclude: ["__main__:*"]
        outermost: true
        on_call: begin
        on_return: end
      # Calls in a trainer's evaluation before it trains count as nested, and so are no steps.
      - target:
          - transformers.trainer:Trainer.evaluation_loop
          - lightning.pytorch.loops.evaluation_loop:_EvaluationLoop.run
          - pytorch_lightning.loops.evaluation_loop:_EvaluationLoop.run
        outermost: true
        on_call: claim
