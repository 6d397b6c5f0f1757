"""A listener that adds the windows that `autonvtx capture` asks for to the schedule."""

from __future__ import annotations

from time import monotonic_ns

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.steps.counter import Step
from autonvtx.agent.windows.schedule import Schedule
from autonvtx.run_folder import requests


class Requests:
    """Looks as a step begins, not from a thread: a thread would make the job's forks unsafe."""

    def __init__(self, schedule: Schedule, journal: Journal) -> None:
        self._schedule, self._journal = schedule, journal
        self.paused = False  # while another process dictates the windows
        self._known = self._next_look = 0

    def step_begins(self, step: Step) -> None:
        if (now := monotonic_ns()) < self._next_look or self.paused:
            return
        self._next_look = now + requests.POLL_NS
        for window in requests.read(self._journal.folder)[self._known :]:
            self._known += 1
            if step.ordinal > 1 and step.position(window) > window.first:
                text = f"the request for steps {window} reached some processes late"
                self._journal.note("request", text, failure=True)
            if step.position(window) <= (window.last or 0):
                self._schedule.add(window)
