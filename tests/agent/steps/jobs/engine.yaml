rules:
  - {target: "engine:poll", in_step: true}
  - {target: "engine:forward", category: forward}
  - {target: "engine:load_weights", category: weight_sync}
step:
  - source: the trainer
    priority: 40
    marks: {target: "engine:train_step", on_call: begin, on_return: end}
  - source: the scheduler
    priority: 6
    serves_as: engine
    marks: {target: "engine:run_batch", on_call: begin, on_return: end}
  - source: the worker
    priority: 5
    serves_as: engine_worker
    marks: {target: "engine:execute", on_call: begin, on_return: end}
  - source: a child's updates
    priority: 10
    marks: {target: "engine:update", on_call: begin, on_return: end}
