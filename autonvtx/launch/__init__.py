"""Starts a job, under nsys if asked, and stays with it until it ends.

A plan and the user's command come in. Out go the job's environment and command line, and at the end
its exit status. Signals are passed on to the job meanwhile.
"""
