"""Hooks for autograd nodes that can be used again, and withdrawn. They keep nothing of the job's.

As in `Tensor.register_hook`, a node takes its table of hooks from a tensor, here one of ours. That
costs a fraction of `node.register_prehook`, and makes no handle that the job could notice.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any


class Table(dict[int, Any]):
    __slots__ = ("__weakref__",)


_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def new_carrier() -> tuple[Any, Table]:
    """A tensor, and its empty table."""
    torch, table = sys.modules["torch"], Table()
    with torch._C.DisableTorchFunction():
        # Unlike with other ways to make a tensor, no tracer or default device has a say.
        carrier = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        carrier._backward_hooks = _tables[id(table)] = table
    return carrier, table


def withdraw_hooks() -> None:
    for reference in _tables.valuerefs():  # a copy, as another thread may add one
        if table := reference():
            table.clear()
