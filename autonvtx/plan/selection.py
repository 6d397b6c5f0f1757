"""Which processes `--ranks` and `--roles` select."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from autonvtx.plan import Settings

# The innermost launcher's comes first: under srun, all of torchrun's ranks share SLURM_PROCID.
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)


def is_selected(settings: Settings, rank: int | None, role: str | None) -> bool:
    if settings.ranks is not None and (rank or 0) not in settings.ranks:
        return False
    return settings.roles is None or any(role_matches(role or "", glob) for glob in settings.roles)


def role_matches(role: str, glob: str) -> bool:
    """One process may be `actor_rollout+critic`, and answers to each part and to each word."""
    return any(
        fnmatchcase(name, glob) for name in (role, *role.split("+"), *re.split("[+_]", role))
    )


def rank_from_variables(environ: Mapping[str, str]) -> int | None:
    values = (environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)
