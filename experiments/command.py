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

import ed_jax

Argv = Sequence[str] | None

# The numbers of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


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
        """Raises `InputError`, where argparse would print its usage and exit."""
        raise ed_jax.InputError(f"{message}. See {self.prog} --help.")

    def parse_with_overrides(self, argv: Argv) -> tuple[argparse.Namespace, dict[str, str]]:
        """Returns the command's flags, and the overrides under their dotted keys."""
        words = list(sys.argv[1:] if argv is None else argv)
        flag_words = []
        overrides = {}
        while words:
            word = words.pop(0)
            if not word.startswith("--config."):
                flag_words.append(word)
                continue
            key, equals, value = word.removeprefix("--config.").partition("=")
            if equals:
                overrides[key] = value
            elif words and not words[0].startswith("--"):  # `--config.KEY VALUE`
                overrides[key] = words.pop(0)
            else:  # A bare switch.
                overrides[key] = "true"
        return self.parse_args(flag_words), overrides


class RunParser(Parser):
    """Parses the flags of a command that opens one stored run."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self.add_argument("--workdir", required=True, help="the run folder")
        self.add_argument("--step", type=int, help="which checkpoint (default: the last)")
        self.add_argument("--model", metavar="MODULE:FACTORY", help="import this for its model")


def out_folder(command: str, flags: argparse.Namespace, overrides: Mapping[str, str]) -> Any:
    """Returns `--out`, or else a folder under `runs/` that the same request finds again."""
    from ed_jax import storage
    from ed_jax.runs.folder import short_hash

    request = {key: str(value) for key, value in {**vars(flags), **overrides}.items()}
    folder = storage.as_path(flags.out or f"runs/{command}-{short_hash(request)}")
    if folder.exists() and not folder.is_dir():
        raise ed_jax.InputError(f"--out {folder} is a file; name a folder.")
    return folder


def set_up_process(study: bool = False) -> None:
    """Sets up logging, JAX and the allocator. Call it before anything touches a device.

    Args:
      study: whether the command trains in several threads, as a study does.
    """
    import jax

    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may be in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not _debugging():
        _silence_libraries()

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache, "ed_jax", "xla"))
    # cuDNN's attention puts a pointer into the step, which would differ at every restart.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)

    if not jax.config.values["jax_platforms"] and _has_only_the_gpu_compiler():
        # JAX would take the CPU too, but only after logging a traceback.
        jax.config.update("jax_platforms", "cpu")
    has_accelerator_plugin = _is_installed("jax_plugins") or _is_installed("libtpu")
    if not has_accelerator_plugin or jax.config.values["jax_platforms"] == "cpu":
        _keep_freed_memory(many_threads=study)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _has_only_the_gpu_compiler() -> bool:
    """Tells whether CUDA's plugin is installed with no accelerator, as by the `plan` extra."""
    driver_files = ("/dev/nvidiactl", "/dev/dxg")  # The latter is WSL's.
    has_driver = any(os.path.exists(file) for file in driver_files)
    return _is_installed("jax_cuda13_plugin") and not has_driver and not _is_installed("libtpu")


def _silence_libraries() -> None:
    """Hides the tracebacks of errors that the command outlasts, or reports in one line."""
    for name in ("absl", "asyncio", "fsspec", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _ignore_late_callbacks


def _ignore_late_callbacks(event: "sys.UnraisableHookArgs") -> None:
    # After one read or write of a checkpoint fails, the others call back into a closed loop.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _keep_freed_memory(many_threads: bool) -> None:
    """Stops glibc from returning XLA's scratch memory to the kernel after each CPU step.

    Faulting those pages in again can take as long as a small model's arithmetic.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    # One arena keeps the most memory, but several threads would queue for it.
    if many_threads:
        mallopt(_M_TOP_PAD, 2**26)
    else:
        mallopt(_M_ARENA_MAX, 1)


def run(main: Callable[[Argv], None], argv: Argv = None) -> NoReturn:
    """Runs a command and exits: 2 for bad input, 1 for a failed run, 128 + n for signal n."""
    try:
        main(argv)
    except KeyboardInterrupt as stop:
        device_is_busy = getattr(stop.__cause__, "busy", False)
        signal_number = getattr(stop, "signal", 2)
        _exit(str(stop) or "Interrupted.", 128 + signal_number, at_once=device_is_busy)
    except Exception as error:
        message = None if _debugging() else _explain(error)
        if message is None:
            raise
        status = 2 if isinstance(error, ed_jax.InputError) else 1
        _exit(f"error: {message}", status, at_once=_has_joined_other_hosts())
    sys.exit(0)


def _explain(error: Exception) -> str | None:
    """Returns the message for an error that a user can mend, and None for any other."""
    if isinstance(error, ed_jax.InputError):
        return str(error)
    one_line = " ".join(str(error).split())
    if isinstance(error, OSError | FloatingPointError):
        return one_line
    if type(error).__module__.startswith(("gcsfs", "google.auth")):
        return (
            f"Cannot use the bucket ({one_line}). Check the credentials: "
            "gcloud auth application-default login"
        )
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in one_line:
        return (
            "Out of memory. Raise train.microbatches, set model.remat=true, or lower "
            "train.batch_size, eval.batch_size or measure.chunk_size."
        )
    return None


def _debugging() -> bool:
    return bool(os.environ.get("ED_JAX_DEBUG"))


def _has_joined_other_hosts() -> bool:
    import jax

    return jax.distributed.is_initialized()


def _exit(message: str, status: int, at_once: bool) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if at_once:
        # A normal exit would wait for abandoned work, or for hosts that wait for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
