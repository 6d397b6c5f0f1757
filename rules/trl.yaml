# TRL's trainers derive from Transformers', whose pack counts their steps and has the other phases.
domain: trl
rules:
  - target:
      - trl.trainer.grpo_trainer:GRPOTrainer._generate
      - trl.trainer.rloo_trainer:RLOOTrainer._generate
    name: rollout
    category: rollout
    subclasses: true
    outermost: true
  - target:
      - trl.trainer.grpo_trainer:GRPOTrainer._calculate_rewards
      - trl.trainer.rloo_trainer:RLOOTrainer._calculate_rewards
    name: rewards
    category: reward
    subclasses: true
    outermost: true
  - target: trl.generation.vllm_generation:VLLMGeneration.sync_weights
    name: sync_weights
    category: weight_sync
  - target: trl.trainer.callbacks:SyncRefModelCallback.sync_target_model
    name: sync_reference
    category: weight_sync

  # TRL runs each reward function in a block of that function's name, so the functions themselves
  # stay untouched. Scripts make such blocks too, which is why these have no phase of their own.
  - {target: &block trl.extras.profiling:profiling_context, kind: context, name: "{name}"}
  - {target: *block, kind: context, when: {name: ""}, name: reward model}  # one built in memory
  # These would repeat a range.
  - {target: *block, kind: context, when: {name: _calculate_rewards}, enabled: false}
  - {target: *block, kind: context, when: {name: _get_per_token_logps_and_entropies}, enabled: false}
  - {target: *block, kind: context, when: {name: compute_loss}, enabled: false}
  - {target: *block, kind: context, when: {name: sync_weights}, enabled: false}

  # One method serves every model. Of the rules that fit a call, the last one names it.
  - target: &log_probs
      - trl.trainer.grpo_trainer:GRPOTrainer._get_per_token_logps_and_entropies
      - trl.trainer.rloo_trainer:RLOOTrainer._get_per_token_logps_and_entropies
    name: log_probs
    category: forward
  - target: *log_probs
    when: {model.training: true}
    name: old_log_probs
    category: forward
  - target: *log_probs
    when: {compute_entropy: true}  # only for the loss
    name: policy_log_probs
    category: forward
  # The reference is a frozen copy, or with PEFT the policy without its adapter or with an older one.
  - &reference
    target: *log_probs
    when: {model.training: false, self.model.training: true}
    name: reference_log_probs
    category: forward
  - {<<: *reference, when: {model._adapters_disabled: true}}
  - {<<: *reference, when: {model.active_adapter: ref}}
