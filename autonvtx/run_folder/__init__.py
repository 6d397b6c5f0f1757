"""The on-disk format of a run. Standard library only."""
