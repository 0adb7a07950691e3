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

LOCK_FILE = ".lock"
LEASE_FILE = ".lease"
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
    with _Lease(folder).held() as check_still_held:
        yield check_still_held


class _Lease:
    """A lock made of plain reads and writes, for storage that has no locks of its own.

    Its holder keeps changing a file. A newcomer watches that file, so no two clocks need agree.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._path = folder / LEASE_FILE
        self._owner = uuid.uuid4().hex
        self._released = threading.Event()
        self._lost = threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        """Takes the lease and keeps renewing it. Yields a function that raises if it was lost."""
        self._wait_until_free()
        self._renew()
        time.sleep(RENEW_EVERY / 2)  # Of two runs that start together, the later write wins.
        if not self._read().startswith(self._owner):
            raise FolderBusyError(self._folder)
        thread = threading.Thread(target=self._keep_renewing, daemon=True)
        thread.start()
        try:
            yield self._check_still_held
        finally:
            self._released.set()
            thread.join()
            if not self._lost.is_set():
                self._path.unlink(missing_ok=True)

    def _wait_until_free(self) -> None:
        """Waits for an earlier lease to lapse or be released, and raises if it is renewed."""
        previous = self._read()
        deadline = time.monotonic() + 4 * RENEW_EVERY
        while previous and time.monotonic() < deadline:
            time.sleep(RENEW_EVERY / 5)
            current = self._read()
            if current and current != previous:
                raise FolderBusyError(self._folder)
            previous = current

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_EVERY):
            with contextlib.suppress(Exception):  # The network may be back at the next try.
                holder = self._read()
                if holder and not holder.startswith(self._owner):
                    self._lost.set()
                    return
                self._renew()

    def _check_still_held(self) -> None:
        if self._lost.is_set():
            raise FolderBusyError(self._folder)

    def _read(self) -> str:
        try:
            return self._path.read_text()
        except FileNotFoundError:
            return ""

    def _renew(self) -> None:
        storage.write_whole(self._path, f"{self._owner} {uuid.uuid4().hex}")
