"""Makes the probe of `--modules`, from torch's parts and the session's tool."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from typing import Any

from autonvtx.agent import libraries
from autonvtx.agent.frameworks.modules import calls
from autonvtx.agent.frameworks.modules.hooks import new_carrier
from autonvtx.agent.frameworks.modules.kit import Kit
from autonvtx.agent.frameworks.modules.passes import Passes
from autonvtx.agent.frameworks.modules.paths import ModulePaths, Place
from autonvtx.agent.probes import Probe
from autonvtx.agent.session import Session
from autonvtx.agent.tools.base import Label, Pair

DOMAIN = "modules"
_FORWARD_COLOR, _BACKWARD_COLOR = 0x4E79A7, 0xF28E2B
_READ_SETTING_EVERY = 32
_MOST_VALUES = 16  # looked at in one container of inputs or outputs
# Loaded with torch, as an import in the middle of a step could wait for another thread's.
_calls = libraries.compiled(calls.COMPILED) or calls


class _CompiledAutograd:
    def __init__(self) -> None:
        self._asked, self._looks = False, 0

    def is_on(self) -> bool:
        # The setting is slow to read, and acts through `_enable`, which withdraws our hooks.
        if self._asked or self._looks % _READ_SETTING_EVERY == 0:
            config = sys.modules.get("torch._dynamo.config")
            self._asked = bool(getattr(config, "compiled_autograd", False))
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        self._looks += hasattr(compiler, "_enable")
        return self._asked or getattr(compiler, "compiled_autograd_enabled", False)


class ModuleRanges:
    def __init__(self, session: Session) -> None:
        self._torch, self._session = sys.modules["torch"], session
        self._passes = Passes(self._torch)
        self._compiled_autograd = _CompiledAutograd()
        self._pair = functools.cache(session.tool.pair)

    def probe(self) -> Probe:
        torch, session = self._torch, self._session
        paths = ModulePaths(
            session.plan.settings.modules, (torch.nn.ModuleList, torch.nn.ModuleDict)
        )
        kit = Kit(
            board=session.board,
            error=session.journal.error,
            local=threading.local(),
            places=paths.places,
            add_model=paths.add_model,
            model_called=self._model_called,
            forward_pair=self._forward_pair,
            backward_pair=self._backward_pair,
            tensor=torch.Tensor,
            is_watched=torch.overrides.has_torch_function_unary,
            unwatched=torch._C.DisableTorchFunction,
            values_in=_values_in,
            next_number=torch.autograd._get_sequence_nr,
            new_carrier=new_carrier,
            pass_id=self._passes.current_id,
            passes=self._passes.running,
            pass_begins=self._passes.begins,
        )
        enter, leave, returned = _calls.follow(kit)
        return Probe(enter, leave, reads_arguments=True, returned=returned)

    def _model_called(self) -> bool:
        self._passes.end_failed()
        # A tracer would take our hooks into its graph.
        return not (self._torch.compiler.is_compiling() or self._compiled_autograd.is_on())

    def _forward_pair(self, place: Place) -> Pair:
        place.forward = self._pair(Label(DOMAIN, "forward", f"{place.name}", _FORWARD_COLOR))
        return place.forward

    def _backward_pair(self, place: Place) -> Pair:
        # Autograd may change threads between a module's first node and the next module's.
        name = f"{place.name} (backward)"
        place.backward = self._pair(Label(DOMAIN, "backward", name, _BACKWARD_COLOR, overlaps=True))
        return place.backward


def _values_in(container: Any) -> tuple[Any, ...]:
    """Runs no method of a subclass, which is the job's code."""
    values: Any
    if issubclass(kind := type(container), dict):
        values = dict.values(container)
    else:
        values = (tuple if issubclass(kind, tuple) else list).__iter__(container)
    return tuple(itertools.islice(values, _MOST_VALUES))
