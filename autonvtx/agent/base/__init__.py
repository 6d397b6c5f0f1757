"""What every layer of the agent leans on: the process's journal and identity, and safe ways to load
a library and to look at the job's objects. Used from any thread.
"""
