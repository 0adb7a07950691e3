"""What a PPO config may say, and what is needed to run it."""

import re
import sys
import types

import pytest

from ed_jax import InputError, training
from ed_jax.rl import envs
from ed_jax.rl.train import prepare


def test_a_missing_extra_names_the_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(InputError, match=re.escape('pip install "ed-jax[rl]"')):
        envs.find_game("starpilot")


def test_a_missing_qt_names_the_package(monkeypatch):
    def make_spec(task, **options):
        raise ImportError("libQt5Gui.so.5: cannot open shared object file")

    envpool = types.SimpleNamespace(list_all_envs=lambda: ["StarpilotEasy-v0"], make_spec=make_spec)
    monkeypatch.setitem(sys.modules, "envpool", envpool)
    with pytest.raises(InputError, match="apt install libqt5gui5"):
        envs.find_game("starpilot")


@pytest.mark.parametrize("num_levels", [0, 1, 200, envs.MAX_LEVELS])
def test_the_splits_share_no_level_seed(num_levels):
    game = envs.Game("StarpilotEasy-v0", num_levels, (64, 64, 3), "uint8", 15)
    train, validation, test = map(game.levels, ("train", "validation", "test"))
    assert train.stop <= validation.start < validation.stop <= test.start < test.stop < 2**31


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ppo.minibatches": 7}, "must divide"),
        ({"model.name": "vit"}, "impala"),
        ({"eval.episodes": 1}, "eval.episodes"),
        ({"env.num_levels": 2**30}, "at most"),
        ({"model.width": 10**10}, "model.width"),
        ({"ppo.gamma": 1.5}, "ppo.gamma"),
        ({"ed.num_paths": 3}, "multiple of devices"),
    ],
)
def test_impossible_settings_are_refused(overrides, message, monkeypatch):
    game = envs.Game("StarpilotEasy-v0", 200, (64, 64, 3), "uint8", 15)
    monkeypatch.setattr(envs, "find_game", lambda *arguments: game)  # Without the `rl` extra.
    with pytest.raises(InputError, match=message):
        prepare(training.override(training.load_config("procgen_ppo"), overrides))
