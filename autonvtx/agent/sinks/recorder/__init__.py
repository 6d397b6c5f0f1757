"""The built-in recorder: host time, in a file that is whole whenever the process dies."""
