"""Whole-file reads and writes that are safe on a disk and in a bucket."""

import contextlib
import csv
import errno
import hashlib
import io
import json
import math
import os
import pathlib
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, TypeVar

from etils import epath

from ed_jax.core.errors import InputError

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 2**30
# This folder lies beside a command's output, with an empty file for each content that it wrote.
MARKS = ".ed_jax"
_Read = TypeVar("_Read")
_PAUSES = (0.1, 0.5, 2, 8, 20)  # Seconds between tries.
_PASSING_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ECONNRESET)

# Otherwise `epath` imports TensorFlow for `gs://` paths wherever that is installed.
os.environ.setdefault("EPATH_USE_TF", "0")


def is_remote(path: PathLike) -> bool:
    """Returns whether a path is a URL."""
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """Makes a local path absolute, accepts a `gs://` URL, and refuses any other URL."""
    if not is_remote(path):
        return epath.Path(pathlib.Path(path).expanduser().absolute())
    if not os.fspath(path).startswith("gs://"):
        raise InputError(f"{path} is neither a local path nor a gs:// URL; use one of those.")
    import fsspec

    # Other hosts write to the same folders, so a cached listing would be stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def visible_children(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder by name, without `.DS_Store`, `._x.jpg`, `__MACOSX` and their like."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def is_hidden(name: str) -> bool:
    """Returns whether a name is a dot file's, or one that an operating system leaves behind."""
    return not name or name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def read_text(path: epath.Path) -> str:
    """Reads a text file in UTF-8, UTF-16 or Windows-1252, with its line ends as `\\n`."""
    check_file(path, MAX_TEXT_BYTES)
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), encoding_of(data, path)).read()


def check_file(path: epath.Path, limit: float) -> None:
    """Requires a file of at most `limit` bytes."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}; check its spelling.")
    if path.stat().length > limit:
        raise InputError(f"{path} is over the limit of {limit / 2**30:.3g} GiB; use a part of it.")


def encoding_of(data: bytes, path: epath.Path) -> str:
    """Detects whether a file's bytes are UTF-8, UTF-16 or Windows-1252, and refuses others."""
    import charset_normalizer

    # The library takes some valid UTF-8, such as `Δt`, for Windows-1252. The settings that stop
    # this also make it accept Cyrillic code pages as Windows-1252, so UTF-8 is tried first.
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in data.decode():
            return "utf-8-sig"
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_16", "cp1252"]).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not readable as text; save the file as UTF-8.")
    return match.encoding


def retrying(read: Callable[[], _Read], remote: bool) -> _Read:
    """Calls `read`, and again after a passing fault of a bucket or a network disk.

    One such fault would otherwise end a run of days.
    """
    for pause in _PAUSES:
        try:
            return read()
        except Exception as error:
            passing = remote or getattr(error, "errno", None) in _PASSING_FAULTS
            if not passing or isinstance(error, FileNotFoundError):
                raise
        time.sleep(pause)
    return read()


def max_data_bytes() -> float:
    """Returns the bytes that data may fill: a quarter of the machine's memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 4


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Replaces a file, so that a reader or a crash finds the old one or the new one."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # An object appears only once its upload is complete.
        try:
            path.write_bytes(data)
        except FileNotFoundError:
            raise InputError(f"The bucket of {path} does not exist; check its spelling.") from None
        return
    with replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[IO[bytes]]:
    """Yields a stream that takes the place of a file only once all of it is written."""
    if is_remote(path):
        with tempfile.NamedTemporaryFile() as staged:
            yield staged
            staged.flush()
            epath.Path(staged.name).copy(path, overwrite=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = pathlib.Path(path.parent / f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _mark(path: epath.Path, content: epath.Path) -> epath.Path:
    """Names the empty file that records that ed_jax gave `path` the bytes of `content`."""
    with content.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(path.name)))
    return path.parent / MARKS / digest.hexdigest()[:32]


def mark_own(path: epath.Path, content: epath.Path | None = None) -> None:
    """Records that ed_jax wrote a file, or is about to give it the `content` of another."""
    write_whole(_mark(path, content or path), b"")


def check_own(path: epath.Path) -> None:
    """Refuses to let an output replace a file, unless that is empty or as ed_jax wrote it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it.")
    if path.exists() and path.stat().length and not _mark(path, path).exists():
        raise InputError(
            f"{path} is not as ed_jax wrote it, and would be lost; move it, or write elsewhere."
        )


@contextlib.contextmanager
def replacing_own(path: epath.Path) -> Iterator[IO[bytes]]:
    """Yields a stream that replaces a file in a place that the user chose, if `check_own` agrees.

    The check is made again at the end, as the file may have changed in the meantime.
    """
    check_own(path)
    with replacing(path) as file:
        yield file
        file.flush()
        check_own(path)
        mark_own(path, epath.Path(file.name))


def write_own(folder: epath.Path, files: Mapping[str, Any]) -> None:
    """Writes all these files, or none if one of them would replace a file of the user's.

    A content that is neither text nor bytes is written as JSON.
    """
    for name in files:
        check_own(folder / name)
    for name, content in files.items():
        data = _as_bytes(content)
        with replacing_own(folder / name) as file:
            file.write(data)


def _as_bytes(content: Any) -> bytes:
    if isinstance(content, bytes):
        return content
    text = content if isinstance(content, str) else to_json(content, indent=2) + "\n"
    return text.encode()


def _csv_cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    starts_as_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    if not starts_as_formula:
        return value
    is_sign_or_number = re.fullmatch(r"[+-]|-[\d.]+(e[+-]\d+)?", value)
    return value if is_sign_or_number else f"'{value}"


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Formats rows as CSV, in which a spreadsheet takes no text for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow([_csv_cell(value) for value in row])
    return text.getvalue()


def to_json(value: Any, indent: int | None = None) -> str:
    """Formats a value as strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite_or_none(value), indent=indent)


def _finite_or_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite_or_none(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_none(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_json(path: epath.Path, value: Any) -> None:
    """Replaces a file with a value as strict JSON, safely against a crash."""
    write_whole(path, to_json(value, indent=2) + "\n")


def read_json(path: epath.Path) -> Any:
    """Reads a JSON file, and names the file if it is not valid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); restore or remove it.") from None
