# autonvtx run --rules examples/rules.yaml --steps 10-12 -- python examples/train.py
domain: example
rules:
  - target: __main__:compute_loss
    name: loss
    category: forward
    color: orange
  - target: __main__:Block.forward
    name: block
    payload: x.shape[0]
