"""Turns what the user asked for into a plan.

Flags, environment variables and rule files come in. Out goes one frozen `Plan`, or an error that
names the setting, or the file and line.
"""
