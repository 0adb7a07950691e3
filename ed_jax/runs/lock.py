"""Keeps two runs out of one folder. A killed run never leaves the folder blocked."""

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
# A lease is renewed this often, in seconds, and lapses after four missed renewals.
RENEW_EVERY = 5.0


class FolderBusyError(InputError):
    """Another run holds the folder."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(f"Another run is using {folder}; stop it, or choose another --workdir.")


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Holds a folder, and yields a function that raises if another run has taken it over."""
    if not storage.is_remote(folder) and os.name == "posix":
        import fcntl

        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / LOCK_FILE, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderBusyError(folder) from None
            except OSError as error:  # Some cluster file systems have no locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            else:
                yield lambda: None
                return
    with _lease(folder) as check:
        yield check


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """A lock from plain reads and writes: its holder keeps changing a file.

    A newcomer watches that file, so no two clocks need agree.
    """
    path, owner = folder / LEASE_FILE, uuid.uuid4().hex
    released, lost = threading.Event(), threading.Event()

    def read() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    def renew() -> None:
        storage.write_whole(path, f"{owner} {uuid.uuid4().hex}")

    def keep_renewing() -> None:
        while not released.wait(RENEW_EVERY):
            with contextlib.suppress(Exception):  # The network may be back at the next try.
                if (holder := read()) and not holder.startswith(owner):
                    lost.set()
                    return
                renew()

    def check() -> None:
        if lost.is_set():
            raise FolderBusyError(folder)

    seen, deadline = read(), time.monotonic() + 4 * RENEW_EVERY
    while seen and time.monotonic() < deadline:
        time.sleep(RENEW_EVERY / 5)
        if (now := read()) and now != seen:
            raise FolderBusyError(folder)
        seen = now
    renew()
    time.sleep(RENEW_EVERY / 2)  # Of two runs that start together, the later write wins.
    if not read().startswith(owner):
        raise FolderBusyError(folder)
    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield check
    finally:
        released.set()
        thread.join()
        if not lost.is_set():
            path.unlink(missing_ok=True)
