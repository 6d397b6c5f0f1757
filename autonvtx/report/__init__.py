"""Says where a run's time went.

A run folder or a profiler's report comes in, and `readers` turns it into one `model` of ranges. Out
go summaries, findings and comparisons, as text or in one of the `formats`.
"""
