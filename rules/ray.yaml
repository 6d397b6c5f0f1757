domain: ray
rules:
  # Every task and actor method that a worker runs, as `function` or `Class.method`.
  - target: ray._private.function_manager:FunctionActorManager.get_execution_info
    kind: factory
  - target: ray._private.worker:get
    name: ray.get
  - target:
      - ray.util.collective.collective:allreduce
      - ray.util.collective.collective:allgather
      - ray.util.collective.collective:barrier
      - ray.util.collective.collective:broadcast
      - ray.util.collective.collective:recv
      - ray.util.collective.collective:reduce
      - ray.util.collective.collective:reducescatter
      - ray.util.collective.collective:send
    category: communication
