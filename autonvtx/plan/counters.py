"""What a step number says about a second training. The agent and the run's readers share it."""

from __future__ import annotations

from autonvtx.plan import USER_STEP_PRIORITY, StepSource

# Why a process begins another attempt.
NUMBERS_START_OVER, NEW_MODEL = "numbers_start_over", "new_model"


def counts_whole_training(source: StepSource) -> bool:
    """Whether it reads a counter that runs on through all epochs, as a framework's does.

    A user's `number:` may be a batch's index, so only one such as `self.global_step` is trusted.
    """
    paths = [path for mark in source.marks for path in (mark.finished, mark.number) if path]
    if source.priority < USER_STEP_PRIORITY:
        return bool(paths)
    return any("global" in path for path in paths)


def starts_over(number: int, first: int, last: int) -> bool:
    """Going back to a checkpoint on the way is not starting over, and neither is standing still."""
    return number <= first and number < last
