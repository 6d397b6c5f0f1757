"""Which roles a pattern of `--roles` takes."""

import re
from fnmatch import fnmatchcase


def role_matches(role: str, glob: str) -> bool:
    """One process may be `actor_rollout+critic`, and answers to each part and to each word."""
    return any(
        fnmatchcase(name, glob) for name in (role, *role.split("+"), *re.split("[+_]", role))
    )
