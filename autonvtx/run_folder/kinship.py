"""Tells the ranks and nodes of one job from other commands that were given the same folder."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

# Names of options and variables whose values differ among the launchers of one job. Any name that
# ends in `rank` would be too many: `--lora_rank` is a setting.
_RANK = (
    r"(?:rank|(?:[\w.]+\.)?(?:node|machine|host|local|global|group|world|dist|distributed|worker"
    r"|process|proc)[-_]?(?:rank|id|index|idx)|task[-_]index)"
)
_ADDRESS = r"(?:(?:local|master)[-_]addr|main[-_]process[-_]ip|rdzv[-_](?:endpoint|conf))"
_DEVICE = r"(?:gpu|gpu[-_]id|device|cuda_visible_devices|nproc[-_]per[-_]node)"
_NODE = r"--(?:node|machine)[-_]rank[= ](\d+)"
_RANK_VARIABLES = ("RANK", "NODE_RANK", "LOCAL_RANK")
_MEETING_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")


class Kinship(NamedTuple):
    """Checksums, so that they fit in a file's name and show nothing of the environment."""

    command: str  # without the options that differ among ranks
    outline: str  # also without bare numbers, such as the node's in `bash start.sh 1`
    group: str  # what ties the process to others, whatever they run; may be empty
    place: str  # which of the group it is

    def __str__(self) -> str:
        return ".".join(self)

    @classmethod
    def of(cls, command: Sequence[str], launch: str, task: int) -> Kinship:
        """`launch` names the `srun` or `mpirun` of which this is one of many tasks, if any."""
        ranks = [os.environ.get(name, "") for name in _RANK_VARIABLES]
        group = launch
        if not group and any(ranks) and os.environ.get("MASTER_ADDR"):
            group = " ".join(os.environ.get(name, "") for name in _MEETING_VARIABLES)
        words = _common_words(command, any(ranks))
        if not group and (node := re.search(_NODE, " ".join(command))):
            # A launcher such as torchrun: its nodes may give the script different arguments.
            script = next((at for at, word in enumerate(words) if word.endswith(".py")), len(words))
            group, _ = _without("config[-_]file", r"\S+", " ".join(words[: script + 1]))
            ranks.append(node[1])
        after = zip(["", *words], words, strict=False)
        outline = [word for last, word in after if not word.isdecimal() or _takes_a_value(last)]
        return cls(_sum(words), _sum(outline), group and _sum([group]), _sum([str(task), *ranks]))

    @classmethod
    def parse(cls, text: str) -> Kinship | None:
        parts = text.split(".")
        return cls(*parts) if len(parts) == len(cls._fields) else None

    def runs_the_same(self, other: Kinship, on_other_host: bool) -> bool:
        return self.command == other.command or (on_other_host and self.outline == other.outline)

    def is_peer(self, other: Kinship) -> bool:
        return bool(self.group) and self.group == other.group and self.place != other.place


def _common_words(command: Sequence[str], has_rank: bool) -> list[str]:
    # As one text, since a shell's -c holds a whole command in one word.
    text = " ".join([*map(os.path.basename, command[:1]), *command[1:]])
    text, ranks = _without(_RANK, r"\S+", text)
    text, _ = _without(_ADDRESS, r"[^\s:]+", text)  # The port stays: it is the job's own.
    if has_rank or ranks:  # Without ranks, another GPU is another job.
        text, _ = _without(_DEVICE, r"\S+", text)
    return text.split()


def _without(name: str, value: str, text: str) -> tuple[str, int]:
    """Takes out `--name value`, `--name=value` and `name=value`, and counts them."""
    return re.subn(rf"(?i)(?<!\S)(?:--?{name}(?:=|\s+)|\+*{name}=){value}", "", text)


def _takes_a_value(word: str) -> bool:
    return word.startswith("-") and "=" not in word


def _sum(words: Sequence[str]) -> str:
    return f"{zlib.crc32(' '.join(words).encode(errors='replace')):08x}"
