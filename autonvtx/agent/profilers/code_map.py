"""What a report needs to make sense of sampled frames, and only the job knows."""

from __future__ import annotations

import os
import sys

from autonvtx.agent.base.introspection import namespace_of
from autonvtx.agent.probes.sites import Gate
from autonvtx.common import locations


class CodeMap:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._modules: set[str] = set()
        self._wrappers: set[str] = set()

    def news(self) -> dict[str, object]:
        """The fields of an event. Modules and wrappers are those not told of before."""
        codes = (site.code for site in self._gate.sites() if site.code)
        wrappers = {f"{c.co_filename}:{c.co_firstlineno}:{c.co_name}" for c in codes}
        wrappers -= self._wrappers
        self._wrappers |= wrappers
        return {
            "autonvtx": locations.PACKAGE,
            "standard": locations.STANDARD_LIBRARY,
            "scripts": os.path.dirname(sys.executable),
            "modules": self._new_modules(),
            "wrappers": sorted(wrappers),
        }

    def _new_modules(self) -> dict[str, str]:
        """The user's, by their files. An installed module's name follows from its path."""
        found: dict[str, str] = {}
        for name, module in sys.modules.copy().items():
            file = None if name in self._modules else namespace_of(module).get("__file__")
            if type(file) is str:
                self._modules.add(name)
                if not locations.is_installed(file):
                    found.setdefault(file, "__main__" if name == "__mp_main__" else name)
        return found
