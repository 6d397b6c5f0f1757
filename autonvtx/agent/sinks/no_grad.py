"""Tells which forward passes ran without gradients, as a loop's own evaluation does.

They get a second range around them, of ours. So theirs keeps its name and phase, and the fact
reaches every sink, also one whose library takes nothing but a name.
"""

from __future__ import annotations

import sys
from typing import Any

from autonvtx.agent.probes import Probe
from autonvtx.agent.sinks.sink import Label, Prepare
from autonvtx.plan import NO_GRAD_RANGE, OWN_DOMAIN

_NO_GRAD = Label(OWN_DOMAIN, None, NO_GRAD_RANGE, 0x808080)


def marking_no_grad(forward: Probe, prepare: Prepare) -> Probe:
    """`forward`, and the second range under `no_grad` and `inference_mode`."""
    state: Any = sys.modules.get("torch._C")
    if not hasattr(state, "_is_fwd_grad_enabled"):
        return forward
    has_gradients, is_inference = state.is_grad_enabled, state.is_inference_mode_enabled
    # An autograd.Function's forward, as of a checkpoint or a compiled graph, has no gradients and
    # is training all the same. Unlike `no_grad`, it switches forward-mode gradients off too.
    is_outside_function = state._is_fwd_grad_enabled
    begin_mark, end_mark = prepare(_NO_GRAD)
    begin, end = forward.enter, forward.leave

    def enter(*call: Any) -> tuple[Any, ...]:
        if has_gradients() or not (is_outside_function() or is_inference()):
            return (begin(*call),)
        return begin_mark(), begin(*call)

    def leave(tokens: tuple[Any, ...]) -> None:
        end(tokens[-1])
        if len(tokens) > 1:
            end_mark(tokens[0])

    return Probe(enter, leave, reads_arguments=forward.reads_arguments)
