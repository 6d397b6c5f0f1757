"""Streams the events of a Chrome trace, plain or gzipped. Bad files fail before the long parse."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from autonvtx.common.errors import UnreadableError
from autonvtx.report.progress import with_progress

SUFFIXES = (".json", ".json.gz")

_MB, _CHUNK = 2**20, 2**16
# Real traces unpack to about 20 times their size.
MOST_UNPACKED_MB, MOST_TIMES_PACKED, ALWAYS_ALLOWED_MB = 8192, 500, 256
_HEAD_MB, _LARGEST_EVENT_MB = 4, 16
# Some releases of torch do not escape these in names, and JSON needs none of them.
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_CUT_SHORT = "it is not a whole torch.profiler trace: it is cut short; was it still being written?"


class TraceFile:
    """Raises UnreadableError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.head = file.read(_HEAD_MB * _MB)
            if not re.match(rb'(?s)\s*\{.*?"traceEvents"\s*:\s*\[', self.head):
                raise UnreadableError("it is not a torch.profiler trace: it has no traceEvents")
            self._size, tail = self._size_and_tail(file)
        if not tail.rstrip().endswith(b"}"):
            raise UnreadableError(_CUT_SHORT)
        self._around_events = self.head.partition(b'"traceEvents"')[0] + tail

    def fact(self, pattern: bytes) -> str | None:
        """The pattern's group, among the few fields that stand before and after the events."""
        found = re.search(pattern, self._around_events)
        return found[1].decode(errors="replace") if found else None

    def events(self) -> Iterator[Any]:
        """A number with a fraction is a Decimal: a float would blur a Unix time in microseconds."""
        import ijson

        chunks, since_event = self._chunks(), 0

        def read(size: int) -> bytes:
            nonlocal since_event
            if (since_event := since_event + _CHUNK) > _LARGEST_EVENT_MB * _MB:
                raise UnreadableError(f"it has {_LARGEST_EVENT_MB} MB with no event in it")
            return next(chunks, b"") if size else b""

        try:
            for event in ijson.items(SimpleNamespace(read=read), "traceEvents.item"):
                since_event = 0
                yield event
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise UnreadableError(
                _CUT_SHORT if "premature" in cause else f"it is not valid JSON ({cause})"
            ) from None

    def _chunks(self) -> Iterator[bytes]:
        """Valid UTF-8. They are small, as many events at once keep the garbage collector busy."""
        repair = codecs.getincrementaldecoder("utf-8")("replace").decode
        with self._opened() as file:
            for _ in with_progress(range(0, self._size, _MB), "reading", "MB"):
                text = repair(file.read(_MB).translate(_CONTROLS_TO_SPACES)).encode()
                yield from (text[at : at + _CHUNK] for at in range(0, len(text), _CHUNK))

    def _size_and_tail(self, file: IO[bytes] | gzip.GzipFile) -> tuple[int, bytes]:
        size = self._path.stat().st_size
        if not isinstance(file, gzip.GzipFile):
            file.seek(max(0, size - _MB))
            return size, file.read()
        limit = min(MOST_UNPACKED_MB, max(ALWAYS_ALLOWED_MB, MOST_TIMES_PACKED * size // _MB))
        last = self.head, b""
        while chunk := file.read(_MB):  # many times quicker than parsing
            last = last[1] or last[0], chunk
            if file.tell() > limit * _MB:
                raise UnreadableError(
                    f"it unpacks to over {limit:,} MB, the limit for a file of its size; "
                    "if it is a real trace, gunzip it first"
                )
        return file.tell(), b"".join(last)[-_MB:]

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        try:
            with self._path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except EOFError:
            raise UnreadableError(_CUT_SHORT) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UnreadableError(f"its gzip data is damaged ({error})") from None
        except OSError as error:
            raise UnreadableError(error.strerror) from None
