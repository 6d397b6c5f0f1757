"""Ray: reaches the workers, tells them the controller's step, and brings their files home.

Nothing is imported from Ray before the job has imported it, and no call or actor of ours runs on a
worker of the job. A step travels as a stamp on the job's own calls, and its end through Ray's
key-value store.
"""
