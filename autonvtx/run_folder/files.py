"""Writing from inside a job, where the disk may fill and descriptors may be closed under us."""

from __future__ import annotations

import errno
import functools
import mmap
import os
import weakref
from typing import Any

try:
    import ctypes
except ImportError:  # a Python built without libffi
    ctypes = None  # type: ignore[assignment]

# A position that no other file is likely to be at, and that every file system allows.
_PARKED = 0x7AB5_C0DE
# Where a write to a mapped page cannot fail once its block is allocated. Elsewhere, as on a network
# or a copy-on-write file system, a failure would reach the job as SIGBUS. A container's overlay is
# taken to lie on one of the others.
_SAFE_TO_MAP = ("ext2", "ext3", "ext4", "xfs", "tmpfs", "overlay")


class OwnFile:
    """A new file. Every method raises OSError."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._open(os.O_CREAT | os.O_EXCL)

    def _open(self, flags: int) -> None:
        self._descriptor = os.open(self.path, os.O_RDWR | flags, 0o666)
        os.lseek(self._descriptor, _PARKED, os.SEEK_SET)

    def descriptor(self) -> int:
        """A job that closes all descriptors may have one of its own files under our number."""
        try:
            ours = os.lseek(self._descriptor, 0, os.SEEK_CUR) == _PARKED
        except OSError:
            ours = False
        if not ours:
            self._open(0)
        return self._descriptor

    def write_at(self, offset: int, data: bytes) -> None:
        if os.pwrite(self.descriptor(), data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def map(self, offset: int, size: int) -> memoryview:
        """Through libc: Python's mmap keeps a descriptor, and closes it whoever has it by then."""
        os.posix_fallocate(self.descriptor(), offset, size)  # or a full disk would be SIGBUS
        libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, size, access, mmap.MAP_SHARED, self.descriptor(), offset)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        chunk = (ctypes.c_char * size).from_address(address)
        weakref.finalize(chunk, libc.munmap, address, size).atexit = False
        return memoryview(chunk).cast("B")

    def is_safe_to_map(self) -> bool:
        if ctypes is None:
            return False
        device = os.fstat(self.descriptor()).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        try:
            with open("/proc/self/mountinfo", errors="replace") as mounts:
                kinds = [m.partition(" - ")[2].split()[0] for m in mounts if m.split()[2] == number]
        except (OSError, IndexError):
            return False
        return bool(kinds) and kinds[0] in _SAFE_TO_MAP


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc


def append(path: str, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        if os.write(descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(descriptor)


def replace(path: str, data: bytes) -> None:
    """A reader finds the old content or the new, and never a part."""
    with open(draft := f"{path}.draft", "wb") as file:
        file.write(data)
    os.replace(draft, path)
