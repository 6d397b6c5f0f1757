"""A rule file's `step:` key."""

from __future__ import annotations

from autonvtx.config.nodes import Node, optional
from autonvtx.config.selectors import (
    SELECTOR_KEYS,
    FileContext,
    entry_fields,
    parse_argument_path,
    read_selectors,
)
from autonvtx.config.settings import one_of, parse_count
from autonvtx.plan import STEP_ACTIONS, USER_STEP_PRIORITY, StepMark, StepSource

STEP_KEYS = (*SELECTOR_KEYS, "number")
SOURCE_KEYS = ("source", "priority", "marks")
MARK_KEYS = (*SELECTOR_KEYS, "on_call", "on_return", "finished", "number", "stride")


def read_step_sources(node: Node, context: FileContext) -> list[StepSource]:
    entries = node.items()
    if len(entries) > 1 and not all(map(_is_long_form, entries)):
        raise node.error(
            "one rule counts steps; if any of several functions is a step, list them under `target`"
        )
    return [
        _long_form(entry, context) if _is_long_form(entry) else _short_form(entry, context)
        for entry in entries
    ]


def _is_long_form(entry: Node) -> bool:
    return isinstance(entry.value, dict) and any(key in entry.value for key in SOURCE_KEYS)


def _short_form(entry: Node, context: FileContext) -> StepSource:
    fields = entry_fields(entry, "step", STEP_KEYS)
    selectors = read_selectors(entry, fields, context, outermost=True)
    number = optional(fields, "number", parse_argument_path)
    return StepSource(
        f"the step rule on {', '.join(selector.target for selector in selectors)}",
        USER_STEP_PRIORITY,
        tuple(StepMark(selector, "begin", "end", number=number) for selector in selectors),
    )


def _long_form(entry: Node, context: FileContext) -> StepSource:
    fields = entry.fields("a step source", SOURCE_KEYS)
    for key in ("source", "marks"):
        if key not in fields or not fields[key].items():
            raise entry.error(f"this step source has no {key}; it needs both source and marks")
    return StepSource(
        fields["source"].text(),
        optional(fields, "priority", parse_count) or USER_STEP_PRIORITY,
        tuple(mark for node in fields["marks"].items() for mark in _marks(node, context)),
    )


def _marks(entry: Node, context: FileContext) -> list[StepMark]:
    fields = entry.fields("a step mark", MARK_KEYS)
    selectors = read_selectors(entry, fields, context)
    on_call = optional(fields, "on_call", one_of(STEP_ACTIONS))
    on_return = optional(fields, "on_return", one_of(STEP_ACTIONS))
    if on_call is None and on_return is None:
        raise entry.error("this step mark does nothing; give it on_call or on_return")
    if "finished" in fields and "number" in fields:
        raise fields["number"].error("a mark has either finished or number; remove one")
    if "stride" in fields and "finished" not in fields:
        raise fields["stride"].error("stride is how far a step moves finished; add finished")
    finished, number, stride = (
        optional(fields, key, parse_argument_path) for key in ("finished", "number", "stride")
    )
    return [
        StepMark(selector, on_call, on_return, finished, number, stride) for selector in selectors
    ]
