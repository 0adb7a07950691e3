"""Every test runs on four CPU devices, with no network but for named models.

With `JAX_PLATFORMS=cuda,cpu` they run on the GPU instead. Implicit rank promotion is an error.
"""

import gc
import os
import pathlib
import runpy
import socket
import types

import jax
import pytest
from compiling import compilations

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

TESTS = pathlib.Path(__file__).parent
runpy.run_path(str(TESTS / "startup/sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS / "startup"), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="XLA does not optimise")


def pytest_configure(config):
    """Small tests spend their time in the compiler, and these flags halve it."""
    if config.getoption("--quick-compile"):
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        flags += ["--xla_llvm_disable_expensive_passes=true"]
        if jax.__version_info__[:2] == (0, 10):  # An unknown flag aborts another release.
            flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_multi_thread_eigen=false"]
            flags += ["--xla_cpu_parallel_codegen_split_count=1"]
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("thorough_except")
        if quick and not any(word in item.callspec.id for word in quick.args):
            item.add_marker("thorough")


def pytest_sessionfinish():
    gc.freeze()  # Or the last collections outlast the time that a worker is given to exit.


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """One cache for all processes, and for the next run. `--cache-clear` empties it."""
    folder = pytestconfig.cache.mkdir("xla")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def programs_in_memory():
    with compilations() as names:
        yield names


@pytest.fixture(scope="module", autouse=True)
def bounded_memory(programs_in_memory):
    """JAX keeps every compiled program, and those of all tests would take over 10 GB a worker."""
    yield
    if len(programs_in_memory) > 500:
        programs_in_memory.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def curves_drawn_once():
    """Rendering takes most of a tiny run. Curves with the same labels reuse the first picture."""
    from ed_jax import plots
    from ed_jax.runs import loop

    pictures = {}

    def to_png(figure):
        labels = str([(ax.get_title(), ax.get_legend_handles_labels()[1]) for ax in figure.axes])
        if labels not in pictures:
            pictures[labels] = plots.to_png(figure)
        return pictures[labels]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "plots", types.SimpleNamespace(to_png=to_png))
        yield


@pytest.fixture
def one_device(monkeypatch):
    """For runs of many steps, each of which takes twice as long on four devices."""
    from ed_jax.training import sharding

    mesh = sharding.data_mesh
    monkeypatch.setattr(sharding, "data_mesh", lambda own=None: mesh(own or jax.devices()[:1]))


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
