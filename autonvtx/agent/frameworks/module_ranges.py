"""`--modules`: a range for each nn.Module's forward and backward.

Module backward hooks would insert nodes into the autograd graph and forbid in-place operations.
Instead we note which sequence numbers a forward gave to its nodes, and put plain hooks on the
nodes at its edges. This runs for every module of every step, so it makes as few calls as it can.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

from autonvtx.agent.frameworks.module_backward import BackwardRanges, Call
from autonvtx.agent.frameworks.module_edges import Edges
from autonvtx.agent.frameworks.module_paths import ModulePaths, Place
from autonvtx.agent.probes import Args, Kwargs, Probe
from autonvtx.agent.session import Session
from autonvtx.agent.tools.base import Label, Pair

DOMAIN = "modules"
_FORWARD_COLOR, _BACKWARD_COLOR = 0x4E79A7, 0xF28E2B
_DYNAMO_MODULES = "torch._dynamo.config", "torch._dynamo.compiled_autograd"


class _Thread(threading.local):
    call: Call | None = None
    edges: Edges | None = None


def _compiled_autograd_is_on() -> bool:
    config, compiler = map(sys.modules.get, _DYNAMO_MODULES)
    asked = getattr(config, "compiled_autograd", False)
    return bool(asked or getattr(compiler, "compiled_autograd_enabled", False))


class ModuleRanges:
    def __init__(self, session: Session) -> None:
        torch = self._torch = sys.modules["torch"]
        self._session = session
        containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
        self._paths = ModulePaths(session.plan.settings.modules, containers)
        self._backward = BackwardRanges(torch, session, self._backward_pair)
        self._next_number = torch.autograd._get_sequence_nr
        self._thread = _Thread()
        self._pair = functools.cache(session.tool.pair)

    def probe(self) -> Probe:
        return Probe(self._enter, self._leave, reads_arguments=True)

    def _enter(self, args: Args, kwargs: Kwargs) -> Call | None:
        try:
            module = id(args[0])
            place = self._paths.places.get(module) or self._paths.add_model(args[0])
            if place.name is None:
                return None
            call = Call()
            call.module, call.place = module, place
            call.first = call.past = self._next_number()
            call.parent = parent = self._thread.call
            call.edges = edges = parent.edges if parent else self._model_called()
            if parent and edges:
                edges.hook(args[1:], parent)
            begin, call.end = place.forward or self._forward_pair(place)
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
                if call.past > call.first and call.edges:
                    call.edges.hook((result,), call)
            except Exception as error:
                self._session.journal.error("following a module's backward", error)

    def _leave(self, call: Call | None) -> None:
        if call:
            self._thread.call = call.parent
            call.end(call.token)

    def _model_called(self) -> Edges | None:
        self._backward.end_failed_passes()
        if self._torch.compiler.is_compiling() or _compiled_autograd_is_on():
            return None  # A tracer would take our hooks into its graph.
        if (edges := self._thread.edges) is None:
            edges = self._thread.edges = Edges(self._torch, self._backward.node_runs)
        edges.hooked.clear()
        return edges

    def _forward_pair(self, place: Place) -> Pair:
        place.forward = self._pair(Label(DOMAIN, "forward", f"{place.name}", _FORWARD_COLOR))
        return place.forward

    def _backward_pair(self, place: Place) -> Pair:
        # Autograd may change threads between a module's first node and the next module's.
        name = f"{place.name} (backward)"
        place.backward = self._pair(Label(DOMAIN, "backward", name, _BACKWARD_COLOR, overlaps=True))
        return place.backward
