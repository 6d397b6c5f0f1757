"""Gives their callers back to stacks that py-spy read only in part.

The job runs on while a stack is read. If a function returns or a generator yields just then, the
way to its callers is lost, and with it the user's own line.
"""

from __future__ import annotations

from autonvtx.report.model import Samples, Stack

_Function = tuple[str, str]


def mended(samples: Samples) -> Samples:
    """A stack's outermost function gets the callers that it was last seen with."""
    roots = [(stack[0].file, stack[0].function) for stack in samples.stacks]
    if len(known := set(roots)) == 1:
        return samples
    shown = [_callers_in(stack, known) for stack in samples.stacks]
    called = {function for each in shown for function, above in each.items() if above}
    # Only whole stacks tell the callers.
    shown = [{} if root in called else each for root, each in zip(roots, shown, strict=True)]
    # One that is torn when it is first seen gets those that it is next seen with.
    callers = {function: above for each in reversed(shown) for function, above in each.items()}

    places = {stack: place for place, stack in enumerate(samples.stacks)}
    rows = samples.rows.copy()
    for row, place in enumerate(rows["stack"].tolist()):
        callers.update(shown[place])
        if above := callers.get(roots[place]):
            rows["stack"][row] = places.setdefault(above + samples.stacks[place], len(places))
    return samples._replace(stacks=list(places), rows=rows)


def _callers_in(stack: Stack, functions: set[_Function]) -> dict[_Function, Stack]:
    """Of a function that calls itself, the outermost call's."""
    found: dict[_Function, Stack] = {}
    for depth, frame in enumerate(stack):
        if (frame.file, frame.function) in functions:
            found.setdefault((frame.file, frame.function), stack[:depth])
    return found
