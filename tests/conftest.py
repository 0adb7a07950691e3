"""Every test runs on four CPU devices, with no network but for named models.

With `JAX_PLATFORMS=cuda,cpu` they run on the GPU instead. Implicit rank promotion is an error.
"""

import os
import pathlib
import socket

import jax
import pytest

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="XLA does not optimise")


def pytest_configure(config):
    """Small tests spend their time in the compiler, and these flags halve it."""
    if config.getoption("--quick-compile"):
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        if jax.__version_info__[:2] == (0, 10):  # Later releases abort on this flag.
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for this process, its peers and the commands they start."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, request):
    """Fails a test that looks up another host, even if a library swallows the error."""
    resolve, asked = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            asked.append(host)
            raise socket.gaierror(f"tests may not reach {host}")
        return resolve(host, *args, **kwargs)

    if not request.node.get_closest_marker("download"):
        monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not asked


@pytest.fixture(scope="session")
def large_data():
    """Finds an entry of the folder `$ED_JAX_DATA`, or skips the test."""

    def find(name):
        root = os.environ.get("ED_JAX_DATA")
        if not root or not (pathlib.Path(root) / name).exists():
            pytest.skip(f"needs {name} in the folder that ED_JAX_DATA names")
        return (pathlib.Path(root) / name).absolute()

    return find
