"""`--modules`: a range for each nn.Module's forward and backward.

Module backward hooks would insert nodes into the autograd graph and forbid in-place operations.
Instead we note which sequence numbers a forward gave to its nodes, and put plain pre-hooks on the
nodes at its edges. Autograd runs nodes in falling order of those numbers, so a module's backward
lasts from its first hooked node until a hooked node that is not its own.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from autonvtx.agent.frameworks.module_paths import ModulePaths
from autonvtx.agent.probes import Args, Kwargs, Probe
from autonvtx.agent.session import Session
from autonvtx.agent.tools.base import Label, Pair

DOMAIN = "modules"
_FORWARD_COLOR, _BACKWARD_COLOR = 0x4E79A7, 0xF28E2B
_MOST_VALUES = 16  # looked at in one container of inputs or outputs
_NO_BACKWARD = -1


class _Call:
    __slots__ = ("end", "first", "hooked", "module", "name", "parent", "past", "token")

    def __init__(self, module: int, name: str, parent: _Call | None, first: int) -> None:
        self.module, self.name, self.parent = module, name, parent
        self.first = self.past = first  # the sequence numbers of its nodes
        self.hooked: set[int] = parent.hooked if parent else set()
        self.end: Any = None
        self.token: Any = None


class _Thread(threading.local):
    call: _Call | None = None


class ModuleRanges:
    def __init__(self, session: Session) -> None:
        torch = self._torch = sys.modules["torch"]
        self._session = session
        containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
        self._paths = ModulePaths(session.plan.settings.modules, containers)
        self._next_number = torch.autograd._get_sequence_nr
        self._backward_id = torch._C._current_graph_task_id
        self._thread = _Thread()
        self._forward_pairs: dict[str, Pair] = {}
        self._backward_pairs: dict[str, Pair] = {}
        self._in_backward: dict[int, list[tuple[_Call, Any, Any]]] = {}
        self._hooks_allowed = True

    def probe(self) -> Probe:
        return Probe(self._enter, self._leave, reads_arguments=True)

    def _enter(self, args: Args, kwargs: Kwargs) -> _Call | None:
        try:
            module = args[0]
            name = (self._paths.places.get(id(module)) or self._paths.add_model(module)).name
            if name is None:
                return None
            parent = self._thread.call
            if parent is None:
                self._model_called()
            call = _Call(id(module), name, parent, self._next_number())
            if parent and self._hooks_allowed:
                self._hook_nodes(args[1:], parent)
            begin, call.end = self._forward_pairs.get(name) or self._new_forward_pair(name)
            call.token = begin()
        except Exception as error:
            self._session.journal.error("naming a module", error)
            return None
        self._thread.call = call
        return call

    def returned(self, result: Any, args: Args, kwargs: Kwargs) -> None:
        call = self._thread.call
        if call and call.module == id(args[0]):
            try:
                call.past = self._next_number()
                if call.past > call.first and self._hooks_allowed:
                    self._hook_nodes((result,), call)
            except Exception as error:
                self._session.journal.error("following a module's backward", error)

    def _leave(self, call: _Call | None) -> None:
        if call:
            self._thread.call = call.parent
            call.end(call.token)

    def _model_called(self) -> None:
        torch = self._torch
        dynamo = sys.modules.get("torch._dynamo.config")
        # A tracer would take our hooks into its graph.
        tracing = torch.compiler.is_compiling() or getattr(dynamo, "compiled_autograd", False)
        self._hooks_allowed = not tracing
        if self._in_backward and self._backward_id() == _NO_BACKWARD:
            for failed in list(self._in_backward):
                self._backward_ends(failed)

    def _hook_nodes(self, values: Any, call: _Call) -> None:
        with self._torch._C.DisableTorchFunction():  # A tensor subclass must not notice.
            for tensor in self._tensors(values, levels=3):
                node = tensor.grad_fn
                if node is not None and (number := node._sequence_nr()) not in call.hooked:
                    call.hooked.add(number)
                    node.register_prehook(functools.partial(self._node_runs, call, number))

    def _tensors(self, values: Any, levels: int) -> Iterator[Any]:
        for value in values[:_MOST_VALUES]:
            kind = type(value)
            if issubclass(kind, self._torch.Tensor):
                yield value
            elif levels and issubclass(kind, tuple | list):
                yield from self._tensors(tuple(value), levels - 1)
            elif levels and issubclass(kind, dict):
                yield from self._tensors(tuple(dict.values(value)), levels - 1)

    def _node_runs(self, call: _Call | None, number: int, gradients: object) -> None:
        try:
            backward = self._backward_id()
            if (running := self._in_backward.get(backward)) is None:
                running = self._in_backward[backward] = []
                engine = self._torch.autograd.Variable._execution_engine
                engine.queue_callback(functools.partial(self._backward_ends, backward))
            while running and not running[-1][0].first <= number < running[-1][0].past:
                _, end, token = running.pop()
                end(token)
            innermost, starting = running[-1][0] if running else None, []
            while call and call is not innermost:
                if call.first <= number < call.past:
                    starting.append(call)
                call = call.parent
            if self._session.board.emitting and call is innermost:
                for call in reversed(starting):
                    pairs = self._backward_pairs
                    begin, end = pairs.get(call.name) or self._new_backward_pair(call.name)
                    running.append((call, end, begin()))
        except Exception as error:
            self._session.journal.error("following a module's backward", error)

    def _backward_ends(self, backward: int) -> None:
        for _, end, token in reversed(self._in_backward.pop(backward, [])):
            end(token)

    def _new_forward_pair(self, name: str) -> Pair:
        label = Label(DOMAIN, "forward", name, _FORWARD_COLOR)
        return self._forward_pairs.setdefault(name, self._session.tool.pair(label))

    def _new_backward_pair(self, name: str) -> Pair:
        # Autograd may change threads between a module's first node and the next module's.
        label = Label(DOMAIN, "backward", f"{name} (backward)", _BACKWARD_COLOR, overlaps=True)
        return self._backward_pairs.setdefault(name, self._session.tool.pair(label))
