"""Runs inside the user's process."""
