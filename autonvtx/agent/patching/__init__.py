"""Finds what the rules name, puts wrappers in its place, and can put everything back.

Modules come in as they are imported, on the importing thread. Wrappers go out, each with a `Site`.
Nothing here knows what a wrapper's probe will do.
"""
