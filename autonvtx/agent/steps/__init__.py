"""The stream of steps. Calls that step marks name come in, and `StepCounter` tells its listeners.

There is one way to count, whatever the source. Listeners run on the thread that begins or ends the
step, under the counter's lock. They run once a step, when the processor's caches are cold and each
Python call costs microseconds, so each returns as early as it can.
"""
