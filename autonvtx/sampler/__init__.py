"""Runs py-spy on a process: for the agent, and for `doctor`. Standard library only.

The process starts a *keeper* through `remote.Keeper`. The keeper, a program of its own, runs py-spy
and stores what it saw. The two share nothing but a small file, described in `remote`.
"""
