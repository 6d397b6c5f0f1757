# An environment, its wrappers and a vector around them give one range between them.
domain: gymnasium
rules:
  - target:
      - gymnasium.core:Env.step
      - gymnasium.vector.vector_env:VectorEnv.step
    name: env.step
    category: rollout
    subclasses: true
    outermost: true
  - target:
      - gymnasium.core:Env.reset
      - gymnasium.vector.vector_env:VectorEnv.reset
    name: env.reset
    category: rollout
    subclasses: true
    outermost: true
