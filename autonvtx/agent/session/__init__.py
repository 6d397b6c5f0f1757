"""Wires the layers below together for one process. A forked child gets a new `Session`."""
