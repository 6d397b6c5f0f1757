"""All that following modules' calls needs from torch and from the agent."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from autonvtx.agent.frameworks.modules.passes import Running
from autonvtx.agent.frameworks.modules.paths import Place
from autonvtx.agent.sites import Switchboard
from autonvtx.agent.tools.base import Pair


@dataclass(frozen=True, slots=True)
class Kit:
    board: Switchboard
    error: Callable[[str, Exception], None]
    local: threading.local

    places: dict[int, Place]
    add_model: Callable[[Any], Place]
    model_called: Callable[[], bool]  # whether this call's nodes may be hooked
    forward_pair: Callable[[Place], Pair]
    backward_pair: Callable[[Place], Pair]

    tensor: type[Any]
    is_watched: Callable[[Any], bool]  # by a tensor subclass or a mode
    unwatched: Callable[[], AbstractContextManager[object]]
    values_in: Callable[[Any], tuple[Any, ...]]  # of a tuple, list or dict
    next_number: Callable[[], int]  # the sequence number that this thread's next node will get
    new_carrier: Callable[[], tuple[Any, dict[int, Any]]]

    pass_id: Callable[[], int]
    passes: dict[int, Running]
    pass_begins: Callable[[int], Running]
