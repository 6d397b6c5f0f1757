"""One process's part in one Ray job, from `ray.init()` or a worker's start to `ray.shutdown()`."""

from __future__ import annotations

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from autonvtx.agent.frameworks.ray import environment, stamps
from autonvtx.agent.frameworks.ray import mailbox as keys
from autonvtx.agent.frameworks.ray.execution import Callee
from autonvtx.agent.frameworks.ray.follower import Follower
from autonvtx.agent.frameworks.ray.leader import Leader
from autonvtx.agent.frameworks.ray.mailbox import Mailbox
from autonvtx.agent.sites import Binding
from autonvtx.agent.tools.choice import attached_profiler

if TYPE_CHECKING:
    from autonvtx.agent.runtime import Agent

CONTROLLER = "controller"
# Set on an actor's class by its creator, which has all of the class's framework imported.
ROLE_ATTRIBUTE = "_autonvtx_role"


class Connection:
    def __init__(self, agent: Agent, worker: Any, is_spooling: bool) -> None:
        self._agent, self._worker, self._is_spooling = agent, worker, is_spooling
        self.session = agent.session
        self.mailbox = Mailbox(worker)
        self.leader = Leader(self.session, self.mailbox, self._window_closed)
        # Under one nsys with its workers, its capture would swallow those of their calls.
        self.session.capture.discrete = not is_spooling and attached_profiler() is not None

    def assign(self, role: str) -> None:
        session = self.session
        session.identity.assign(role=role)
        if session.plan.settings.windows is None:
            session.board.set_emitting(session.identity.selected)

    def close(self) -> None:
        self.leader.resign()

    def _window_closed(self) -> None:
        pass


class DriverConnection(Connection):
    def __init__(self, agent: Agent, worker: Any, spool: str | None) -> None:
        from autonvtx.agent.frameworks.ray.driver import Driver

        super().__init__(agent, worker, spool is not None)
        self.assign(CONTROLLER)
        self.session.journal.flush()
        self._driver = Driver(self.session.journal, self.mailbox, spool)

    def close(self) -> None:
        super().close()
        self._driver.leave()


class WorkerConnection(Connection):
    def __init__(self, agent: Agent, worker: Any, rules: list[Binding]) -> None:
        super().__init__(agent, worker, environment.SPOOLING in os.environ)
        self._rules = rules
        self.follower = Follower(self.session, self.mailbox, self.leader, self._window_closed)
        # By the id of Ray's own record, which the entry keeps alive.
        self._records: dict[int, tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        self._has_work = False
        setattr(sys, stamps.RECEIVER, stamps.receive)

    def record_for(self, theirs: Any, descriptor: Any) -> Any:
        """What Ray is to run in place of its own record of a function."""
        if known := self._records.get(id(theirs)):
            return known[1]
        ours = theirs
        try:
            with self._lock:
                if not self._has_work:
                    self._has_work = True
                    self._first_call()
            names = descriptor.class_name.rpartition(".")[2], descriptor.function_name
            callee = Callee(self._agent, self.follower, self._rules, theirs.function, *names)
            ours = theirs._replace(function=callee.executor())
        except Exception as error:
            self.session.journal.error("preparing for a call from Ray", error)
        self._records[id(theirs)] = theirs, ours
        return ours

    def close(self) -> None:
        journal = self.session.journal
        if self._is_spooling and journal.is_open and not os.path.isdir(journal.folder):
            journal.broken = True  # The driver has taken everything.
        vars(sys).pop(stamps.RECEIVER, None)
        self.follower.stop()
        self.session.counter.abandon()  # An actor's own last step, of which others must hear.
        super().close()

    def _first_call(self) -> None:
        worker, journal = self._worker, self.session.journal
        if not worker.actor_id.is_nil():
            cls = type(worker.actors[worker.actor_id])
            role = vars(cls).get(ROLE_ATTRIBUTE) or cls.__name__
            self.assign(role)
            self.follower.actor = worker.actor_id.hex()
            journal.event("actor", id=self.follower.actor, role=role)
        if self._is_spooling:
            self.mailbox.put(keys.NODE + worker.current_node_id.hex())

    def _window_closed(self) -> None:
        if self._is_spooling:
            self.mailbox.put(keys.NEWS + self._worker.current_node_id.hex())
