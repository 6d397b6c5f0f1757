rules: toy.data:load_shard
step:
  target: "__main__:train_*"
  exclude: ["*warm_up"]
  subclasses: false
  having: counts
  requires: packaging
  kind: call
  when: {trainer.stride: 1}
  outermost: true
  number: state['step']
capture:
  steps: +2-3
