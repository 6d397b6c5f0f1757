"""`--modules`: a range for each nn.Module's forward and backward.

Module backward hooks would insert nodes into the autograd graph and forbid in-place operations.
Instead `forward` notes which sequence numbers each call gave to its autograd nodes, and `hooks`
puts plain hooks on the nodes that made its inputs and outputs. Autograd runs nodes in falling order
of those numbers, so in `backward` a module's range lasts from its first hooked node until a hooked
node that is not its own. That part runs on autograd's threads.
"""
