"""Flags, variables and rule files become a plan."""
