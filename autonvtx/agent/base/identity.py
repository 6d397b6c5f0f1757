"""Which rank and role this process has, and whether the settings select it."""

from __future__ import annotations

import os
from collections.abc import Callable

from autonvtx.agent.base.journal import Journal
from autonvtx.plan import Settings
from autonvtx.plan.selection import is_selected, rank_from_variables

RankFinder = Callable[[], int | None]


class Identity:
    def __init__(self, settings: Settings, journal: Journal, finders: list[RankFinder]) -> None:
        self._settings, self._journal = settings, journal
        self._finders = finders  # frameworks' own answers, which beat the variables
        self._settled = False  # A framework has given the rank, so the search is over.
        self._logged: object = None
        self.rank: int | None = None
        self.role: str | None = None
        self.follows: int | None = None  # in a helper process, the pid whose steps it goes by
        self.serves = False  # It is an inference engine's, and idle between batches.
        self.selected = True
        # Whether rank or role can change what this process does, and not only what it is called.
        self.decides_selection = settings.ranks is not None or settings.roles is not None

    def refresh(self) -> bool:
        """Looks for the rank again, as it often appears late. Returns whether it is selected."""
        if not self._settled:
            self.rank = self._find_rank()
        state = self.rank, self.role, self.follows, self.serves
        if state != self._logged:
            self._logged = state
            self.selected = is_selected(self._settings, self.rank, self.role)
            self._journal.event(
                "identity",
                quiet=True,
                rank=self.rank,
                role=self.role,
                selected=self.selected,
                follows=self.follows,
                serves=self.serves,
            )
        return self.selected

    def _find_rank(self) -> int | None:
        for find in self._finders:
            if (rank := find()) is not None:
                self._settled = True
                return rank
        return rank_from_variables(os.environ)
