"""The free text of a rule: its name, domain and category."""

from __future__ import annotations

import re
from collections.abc import Callable

from autonvtx.common.errors import UsageError
from autonvtx.config.nodes import Node
from autonvtx.plan import OWN_DOMAIN
from autonvtx.plan.expressions import parse_template


def read_label(node: Node | None, parse: Callable[[str], str] = str) -> str | None:
    if node is None:
        return None
    label = node.read(parse)
    if re.match(r"#[\d{]", node.comment):
        raise node.error(
            f'# starts a comment, which cuts {node.key} short; write "{label} {node.comment}" '
            "in quotes, or put a space after the #"
        )
    return label


def parse_name(text: str) -> str:
    parse_template(text)
    return text


def parse_domain(text: str) -> str:
    # A user's range called `step` or `capture` would pass for one of ours there.
    if text == OWN_DOMAIN:
        raise UsageError(f"{OWN_DOMAIN} is kept for steps and captures; choose another name")
    return text


def default_domain(stem: str) -> str:
    # A file's name may hold bytes that are not text.
    return "user" if stem == OWN_DOMAIN else stem.encode(errors="replace").decode()
