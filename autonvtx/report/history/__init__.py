"""What only a run under `--watch` has: its whole life in coarse rows, and automatic captures."""
