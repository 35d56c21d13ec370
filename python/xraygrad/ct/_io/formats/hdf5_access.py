"""Opening an HDF5 file that a writer, a viewer or this process may also hold."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import h5py

from xraygrad.ct._scan import ScanError

T = TypeVar("T")

#: Access flags, and whether to lock the file. No one pair opens every file: a writer's lock must be
#: ignored, a SWMR writer admits only SWMR readers, and within one process the pairs must agree.
#: SWMR is a last resort, because it waits indefinitely for damaged metadata to be rewritten.
_MODES = (
    (h5py.h5f.ACC_RDONLY, None),
    (h5py.h5f.ACC_RDONLY, False),
    (h5py.h5f.ACC_RDONLY, True),
    (h5py.h5f.ACC_SWMR_READ, False),
)
_IN_USE = re.compile("already open|unable to lock|file locking")


class InUse(ScanError):
    """A file is held in a way that excludes the mode in which it was to be opened."""


@contextlib.contextmanager
def reporting_use(subject: str) -> Iterator[None]:
    """Tell HDF5's errors about a file in use from those about a damaged one."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as failure:
        if not _IN_USE.search(str(failure)):
            raise
        raise InUse(
            f"{subject} is open for writing elsewhere: close it there, or run h5clear -s on it if "
            "its writer has crashed"
        ) from None


def _open(path: Path, flags: int, lock: bool | None) -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(4096)  # By default, each lone row would cost a read of 64 kB.
    if lock is not None:
        access.set_file_locking(lock, False)
    return h5py.File(h5py.h5f.open(os.fsencode(path), flags, access))


def open_for(path: Path, read: Callable[[Any], T]) -> tuple[Any, T]:
    """Open a file in the first mode in which ``read(file)`` works. Return the file and the result.

    HDF5 opens linked files in the same mode, so that must suit those that ``read`` needs.
    """

    def attempt(flags: int, lock: bool | None) -> tuple[Any, T]:
        with reporting_use(path.name), contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(_open(path, flags, lock))
            result = read(file)
            on_failure.pop_all()
            return file, result

    for mode in _MODES[:-1]:
        with contextlib.suppress(InUse):
            return attempt(*mode)
    return attempt(*_MODES[-1])


def open_source(dataset: Any, path: Path) -> Any:
    """Open a source of a virtual dataset in the mode in which HDF5 will open it."""
    parent = dataset.file.id
    flags = parent.get_intent() & h5py.h5f.ACC_SWMR_READ
    with reporting_use(path.name):
        return h5py.File(h5py.h5f.open(os.fsencode(path), flags, parent.get_access_plist()))
