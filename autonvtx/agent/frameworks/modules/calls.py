"""Follows each module's call, forward and backward. `compiled_calls.c` does the same, if built.

Module backward hooks would insert nodes into the autograd graph and forbid in-place operations.
Instead we note which sequence numbers a forward gave to its nodes, and put plain hooks on the nodes
that made its inputs and outputs. Autograd runs nodes in falling order of those numbers, so a
module's backward lasts from its first hooked node until a hooked node that is not its own.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount, maxsize
from types import MethodType
from typing import Any

from autonvtx.agent.frameworks.modules.kit import Kit
from autonvtx.agent.frameworks.modules.paths import Place
from autonvtx.agent.probes import Args, Kwargs

COMPILED = f"{__package__}.compiled_calls"
_MOST_LEVELS = 3  # of containers around an input or output
_MOST_REMEMBERED = 256
_MOST_HOOKS = 16384  # kept for reuse, in a job that never frees its graphs


class _Call:
    """One forward of one module."""

    __slots__ = ("end", "first", "parent", "past", "place", "thread", "token")
    place: Place
    parent: _Call | None
    first: int  # The sequence numbers of its nodes run from `first` to just before `past`.
    past: int
    thread: _Thread | None  # while it is open
    end: Any
    token: Any


class _Hook:
    """Serves one node after another, as making and freeing hooks costs more than using them."""

    __slots__ = ("kit", "number", "owner")
    kit: Kit
    owner: _Call
    number: int


# A hook, the tensor that carries it to a node, and that tensor's table of hooks.
_Carried = tuple[_Hook, Any, dict[int, Any]]


class _Thread:
    __slots__ = ("at", "call", "hooked", "hooks", "hooks_now", "seen", "seen_at", "unused")

    def __init__(self) -> None:
        self.call: _Call | None = None
        self.hooks_now = False
        self.hooks: list[_Carried] = []  # a ring, in which the one at `at` was used last
        self.at = 0
        self.unused = maxsize  # the fewest references to a table; each node that has it adds one
        # Sequence numbers, kept past a model's call as one tensor may be passed in every call.
        self.hooked: set[int] = set()
        # The id of the last tensor looked at, and `now` then. Only a new node can replace its node.
        self.seen = self.seen_at = -1


def follow(kit: Kit) -> tuple[Callable[..., Any], ...]:
    """A probe's `enter`, `leave` and `returned`."""
    return MethodType(_enter, kit), _leave, MethodType(_returned, kit)


def _enter(kit: Kit, args: Args, kwargs: Kwargs) -> _Call | None:
    try:
        place = kit.places.get(id(args[0])) or kit.add_model(args[0])
        if place.name is None:
            return None
        try:
            thread = kit.local.thread
        except AttributeError:
            thread = kit.local.thread = _Thread()
        call = _Call()
        call.thread, call.place = thread, place
        call.first = call.past = now = kit.next_number()
        call.parent = parent = thread.call
        if parent is None:
            thread.hooks_now, thread.seen = kit.model_called(), -1
            if len(thread.hooked) > _MOST_REMEMBERED:
                thread.hooked.clear()
            if len(thread.hooks) > _MOST_HOOKS:
                thread.hooks.clear()
        # Spares a call for the usual input: what the last module returned.
        elif thread.hooks_now and (
            now != thread.seen_at or len(args) != 2 or id(args[1]) != thread.seen
        ):
            _hook(kit, thread, args[1:], parent, now, _MOST_LEVELS)
        begin, call.end = place.forward or kit.forward_pair(place)
        call.token = begin()
    except Exception as error:
        kit.error("naming a module", error)
        return None
    thread.call = call
    return call


def _returned(kit: Kit, call: _Call | None, result: Any) -> None:
    if call and (thread := _close(call)):
        try:
            call.past = now = kit.next_number()
            if now > call.first and thread.hooks_now:
                _hook(kit, thread, (result,), call, now, _MOST_LEVELS)
        except Exception as error:
            kit.error("following a module's backward", error)
        call.end(call.token)


def _leave(call: _Call | None) -> None:
    if call and _close(call):
        call.end(call.token)


def _close(call: _Call) -> _Thread | None:
    thread, call.thread, parent = call.thread, None, call.parent
    while parent and not parent.thread:  # Greenlets end their calls in any order.
        parent = parent.parent
    if thread:
        thread.call = parent
    return thread


def _hook(
    kit: Kit, thread: _Thread, values: tuple[Any, ...], owner: _Call, now: int, levels: int
) -> None:
    """Hooks the nodes that made `values`, each of them once."""
    for value in values:
        if now == thread.seen_at and id(value) == thread.seen:
            continue
        kind = type(value)
        if kind is not kit.tensor and not issubclass(kind, kit.tensor):
            if levels and issubclass(kind, (tuple, list, dict)):
                _hook(kit, thread, kit.values_in(value), owner, now, levels - 1)
        elif kit.is_watched(value):
            with kit.unwatched():
                _hook(kit, thread, (value,), owner, now, 0)
        elif (node := value.grad_fn) is not None:
            thread.seen, thread.seen_at = id(value), now
            if (number := node._sequence_nr()) in thread.hooked:
                continue
            if number < now:  # Else it is another thread's, and this one has yet to use it.
                thread.hooked.add(number)
            hook, carrier, table = _unused_hook(kit, thread)
            hook.kit, hook.owner, hook.number = kit, owner, number
            if not table:  # It is new, or was withdrawn.
                table[0] = MethodType(_node_runs, hook)
            node._register_hook_dict(carrier)


def _unused_hook(kit: Kit, thread: _Thread) -> _Carried:
    hooks = thread.hooks
    # The second try passes a node that outlives the steps.
    for _ in range(2 if hooks else 0):
        thread.at = (thread.at + 1) % len(hooks)
        if getrefcount((carried := hooks[thread.at])[2]) == thread.unused:
            return carried
    hooks.insert(thread.at, carried := (_Hook(), *kit.new_carrier()))
    thread.unused = min(thread.unused, getrefcount(carried[2]))
    return carried


def _node_runs(hook: _Hook, gradient: object) -> None:
    kit, number = hook.kit, hook.number
    call: _Call | None = hook.owner
    try:
        if (running := kit.passes.get(pass_id := kit.pass_id())) is None:
            running = kit.pass_begins(pass_id)
        innermost = None
        while running:
            last, end, token = running[-1]
            if last.first <= number < last.past:
                innermost = last
                break
            del running[-1]
            end(token)
        starting = []
        while call and call is not innermost:
            if call.first <= number < call.past:
                starting.append(call)
            call = call.parent
        if call is innermost and kit.board.emitting:
            while starting:
                call = starting.pop()
                begin, end = call.place.backward or kit.backward_pair(call.place)
                running.append((call, end, begin()))
    except Exception as error:
        kit.error("following a module's backward", error)
