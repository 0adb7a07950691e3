"""Faults that only many hosts, many cores or a restart would meet."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, finish, start_hosts, tiny_flags

from ed_jax import training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("moment", ["save", "evaluation", "compilation"])
def test_a_signal_at_any_moment_saves_on_both_hosts(tmp_path, moment):
    keys = {"train.steps": 200, "checkpoint.every": 50, "eval.every": 50, "measure.num_paths": 0}
    env = {"SIGNAL_DURING": moment, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT / 'tests'}"}
    arguments = tiny_flags(keys | {"ed.weight": 0})
    hosts = start_hosts(arguments, [tmp_path] * 2, 1, [env] * 2, module="signalled")
    outputs = [finish(host, 128 + signal.SIGTERM) for host in hosts]
    step = training.load_run(tmp_path).step
    assert all(f"Saved step {step}." in output for output in outputs)
    assert step <= (10 if moment == "compilation" else 110)


def python(program):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=600)
    assert not done.returncode, done.stderr
    return done.stdout


def test_a_signal_that_a_lone_distributed_process_got_while_loading_stops_it():
    program = """
import os, signal, socket, time
from ed_jax.runs import hosts, signals
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{probe.getsockname()[1]}"
hosts.join_hosts(address, 1, 0)
os.kill(os.getpid(), signal.SIGTERM)
try:
    with signals.stop_requests():
        for _ in range(3000):
            time.sleep(signals.polled(0.01))
except signals.StopRequested as stop:
    print("stopped by", stop.args[0])
"""
    assert f"stopped by {signal.SIGTERM:d}" in python(program)


@pytest.mark.parametrize(("hard", "said"), [(4096, "[0, 1, 2, 3, 4, 5]"), (48, "ulimit -Hn")])
def test_workers_under_a_low_limit_of_open_files(hard, said):
    program = f"""
import resource
from ed_jax import InputError
from ed_jax.data import workers
resource.setrlimit(resource.RLIMIT_NOFILE, (48, {hard}))
try:
    print(list(workers.prefetch(abs, 6, workers=6)))
except InputError as error:
    print(error)
"""
    assert said in python(program)


def test_the_fused_step_has_one_cache_key_in_two_processes():
    program = """
import jax, jax.numpy as jnp, numpy as np
from jax._src import compiler
from jax._src.cudnn import fused_attention_stablehlo
from ed_jax.models.attention import attend
from experiments import command
command.set_up_process()
jax.config.update("jax_num_cpu_devices", 2)
fused_attention_stablehlo.check_cudnn_version = lambda: 91_000
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
x = jax.ShapeDtypeStruct((2, 16, 2, 64), jnp.bfloat16, sharding=rows)
step = jax.jit(jax.grad(lambda x: attend(x, x, x, "cudnn").astype("f4").sum()))
module = step.trace(x).lower(lowering_platforms=("cuda",)).compiler_ir()
devices = np.array(jax.devices())
options = compiler.get_compile_options(1, 2)
print(compiler._get_cache_key(options, devices[0].client, module, devices))
"""
    first, second = python(program), python(program)
    assert first.startswith("jit_")
    assert first == second
