# Values mean what their keys need, whatever YAML would make of them.
domain: null
rules:
  - &shared
    target: toy.data.load_shard
    name: no
    category: 1.10
  - <<: *shared
    target: train:evaluate
    name: 010
  - target: toy.loop:Trainer.update
    enabled: yes
step: __main__:train_step
capture:
  steps: [02, 4]
