$schema: rules.schema.json
domain: myapp
requires: "packaging>=20"
rules:
  - toy.data:load_shard
  - target: toy.data:Dataset.__getitem__
    subclasses: true
    category: data
    payload: index
  - target: "toy.layers:*.forward"
    exclude: ["*Norm.*"]
    when: {self.training: true}
    name: "{self.__class__.__name__} {{forward}}"
    category: forward
    color: green
  - target: __main__:evaluate
    name: "evaluate {split}"
    category: evaluation
    color: "#76b900"
    payload: batch.size
  - target: toy.loop:timer
    kind: context
    domain: timers
    color: 0x76b900
  - target: toy.loop.make_hook
    kind: factory
    name: hook
  - target: toy.loop:walk
    kind: call
    outermost: true
    payload: depth
  - target: "toy.loop:[ep]*"
    having: public
  - target: toy.loop:report
    name: "report {config['sizes'][1]}"
    payload: config['lr']
    requires: "packaging>=21,<10000"
  - target: toy.loop:private
    requires: "packaging>=10000"
  - target: [toy.loop:Trainer.fetch, toy.loop:Trainer.update]
  - target: toy.loop:Trainer.fetch
    enabled: false
step:
  - source: my trainer
    priority: 50
    marks:
      - target: toy.loop:Trainer.resume
        on_return: claim
        finished: self.updates
      - target: "toy.loop:Trainer.[fu]*"
        exclude: "*.update"
        subclasses: true
        requires: "packaging>=21"
        kind: call
        when: {self.stride: 1}
        outermost: true
        on_call: begin
        number: self.current
      - target: toy.loop:Trainer.update
        on_return: end
        finished: self.updates
        stride: self.stride
  - source: outranked
    priority: 10
    marks:
      - target: "toy.loop:*"
        having: public
        on_call: arm
        on_return: next
capture:
  builtin: false
  steps: 22,24-
  ranks: [0]
  roles: all
  discrete: false
  modules: 2
  shapes: false
  tool: record
  out: run
  strict: true
  record_limit_mb: 8
