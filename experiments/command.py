"""What the commands share: flags, process set-up, and errors without tracebacks."""

import argparse
import ctypes
import importlib.util
import io
import logging
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax

from ed_jax import InputError

Argv = Sequence[str] | None


class Parser(argparse.ArgumentParser):
    """Parses a command's own flags, and `--config.KEY=VALUE` overrides."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            prog=f"ed-jax {command}",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        """Raises, where argparse would print its usage and exit."""
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_with_overrides(self, argv: Argv) -> tuple[argparse.Namespace, dict[str, str]]:
        """The flags, and the overrides by dotted key."""
        words = list(sys.argv[1:] if argv is None else argv)
        own, overrides = [], {}
        while words:
            word = words.pop(0)
            if not word.startswith("--config."):
                own.append(word)
                continue
            key, equals, value = word.removeprefix("--config.").partition("=")
            if not equals:  # `--config.KEY VALUE`, or a bare switch.
                value = words.pop(0) if words and not words[0].startswith("--") else "true"
            overrides[key] = value
        return self.parse_args(own), overrides


class RunParser(Parser):
    """For a command that opens one run."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self.add_argument("--workdir", required=True, help="the run folder")
        self.add_argument("--step", type=int, help="which checkpoint (default: the last)")
        self.add_argument("--model", metavar="MODULE:FACTORY", help="import this for its model")


def out_folder(command: str, flags: argparse.Namespace, overrides: Mapping[str, str]) -> Any:
    """`--out`, or else a folder under `runs/` that the same request finds again."""
    from ed_jax import storage
    from ed_jax.runs.folder import short_hash

    request = {key: str(value) for key, value in {**vars(flags), **overrides}.items()}
    folder = storage.as_path(flags.out or f"runs/{command}-{short_hash(request)}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file; name a folder.")
    return folder


def set_up_process(study: bool = False) -> None:
    """Call before anything touches a device. A `study` trains in several threads."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may be in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    # These log tracebacks for errors that the command outlasts, or reports in one line.
    if not _debugging():
        for name in ("absl", "asyncio", "fsspec", "gcsfs"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        sys.unraisablehook = _ignore_late_callbacks
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache, "ed_jax", "xla"))
    # cuDNN's attention puts a pointer into the step, which would differ at every restart.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not jax.config.values["jax_platforms"] and _has_only_the_gpu_compiler():
        jax.config.update("jax_platforms", "cpu")
    if not accelerated or jax.config.values["jax_platforms"] == "cpu":
        _keep_freed_memory(study)


def _has_only_the_gpu_compiler() -> bool:
    """As after installing the `plan` extra. JAX would log a traceback, and then take the CPU."""
    driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))  # The latter is WSL's.
    plugin, tpu = map(importlib.util.find_spec, ("jax_cuda13_plugin", "libtpu"))
    return bool(plugin) and not driver and not tpu


def _ignore_late_callbacks(event: "sys.UnraisableHookArgs") -> None:
    """After one read or write of a checkpoint fails, the others call back into a closed loop."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _keep_freed_memory(threads: bool) -> None:
    """Stops glibc from returning XLA's scratch memory to the kernel after each CPU step.

    Faulting those pages in again can take as long as a small model's arithmetic. One arena keeps
    the most, but `threads` would queue for it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        last = (top_pad, 2**26) if threads else (arena_max, 1)
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), last):
            ctypes.CDLL(None).mallopt(option, value)


def run(main: Callable[[Argv], None], argv: Argv = None) -> NoReturn:
    """Runs a command and exits: 2 for bad input, 1 for a failed run, 128 + n for signal n."""
    try:
        main(argv)
    except KeyboardInterrupt as stop:
        busy = getattr(stop.__cause__, "busy", False)
        _exit(str(stop) or "Interrupted.", 128 + getattr(stop, "signal", 2), at_once=busy)
    except Exception as error:
        explained = None if _debugging() else _explain(error)
        if explained is None:
            raise
        _exit(f"error: {explained[0]}", explained[1])
    sys.exit(0)


def _explain(error: Exception) -> tuple[str, int] | None:
    if isinstance(error, InputError):
        return str(error), 2
    if isinstance(error, OSError | FloatingPointError):
        return " ".join(str(error).split()), 1
    if type(error).__module__.startswith(("gcsfs", "google.auth")):
        return (
            f"Cannot use the bucket ({' '.join(str(error).split())}). Check the credentials: "
            "gcloud auth application-default login"
        ), 1
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return (
            "Out of memory. Raise train.microbatches, set model.remat=true, or lower "
            "train.batch_size, eval.batch_size or measure.chunk_size."
        ), 1
    return None


def _debugging() -> bool:
    return bool(os.environ.get("ED_JAX_DEBUG"))


def _exit(message: str, status: int, at_once: bool = False) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if at_once or (status < 128 and jax.distributed.is_initialized()):
        # A normal exit would wait for abandoned work, or for hosts that wait for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
