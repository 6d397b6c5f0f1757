"""autonvtx's own words: on stderr, prefixed, and unable to harm the job or the terminal."""

import os


def printable(text: str) -> str:
    """`text` with control characters, such as a terminal's escape codes, spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(text: str) -> None:
    lines = "".join(f"autonvtx: {printable(line)}\n" for line in text.split("\n"))
    try:
        # One write keeps ranks' lines whole, and leaves a job's own sys.stderr object alone.
        os.write(2, lines.encode())
    except OSError:
        pass
