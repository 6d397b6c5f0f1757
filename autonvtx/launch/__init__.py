"""A plan becomes a job's environment and command line."""
