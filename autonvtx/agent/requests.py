"""Picks up the windows that `autonvtx capture` asks for."""

from __future__ import annotations

import os

from autonvtx.agent.journal import Journal
from autonvtx.agent.schedule import Step
from autonvtx.plan import Window
from autonvtx.run_folder import layout, requests


class Requests:
    def __init__(self, journal: Journal, manual: bool) -> None:
        self._journal, self._manual = journal, manual
        self._path = requests.path_in(journal.folder)
        self._known = self._known_bytes = 0

    def have_changed(self) -> bool:
        """Since the last `news`. Only on a local file system does the size show that at once."""
        return self._size() != self._known_bytes

    def news(self, step: Step) -> list[Window]:
        """For the start of a step, once `requests.POLL_SECONDS` have passed."""
        size, everything = self._size(), requests.read(self._journal.folder)
        self._known_bytes = size if everything else 0  # The read may have failed.
        asked = everything[self._known :]
        self._known += len(asked)
        for window in asked if step.ordinal > 1 else ():
            if step.position(window) > window.first:
                text = f"the request for steps {window} reached some processes late"
                self._journal.note("request", text, failure=True)
        return [window for window in asked if step.position(window) <= (window.last or 0)]

    def show_progress(self) -> None:
        """On a network file system, other hosts see a write only once the file has been closed."""
        if self._manual:
            try:
                os.close(os.open(self._journal.stem + layout.PROGRESS_SUFFIX, os.O_WRONLY))
            except OSError:
                pass

    def _size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except OSError:
            return 0
