"""Inputs in another form than a run trained on give the same result, or are refused."""

import checkpoints
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import tiny_config

from ed_jax import InputError, training
from experiments import cli

QUICK = {"ed.weight": 0, "measure.num_paths": 0, "eval.every": 0, "checkpoint.every": 0}
RNG = np.random.default_rng(0)
Y = np.arange(120) % 2
PIXELS = RNG.integers(256, size=(120, 8, 8, 1), dtype=np.uint8)
FRAME = pd.DataFrame(
    {"a": RNG.normal(size=120) + 3 * Y, "b": RNG.integers(9, size=120), "c": Y > 0}
)


def train(folder, keys=(), **own):
    results = training.train_and_evaluate(
        tiny_config(QUICK | dict(keys)), folder, progress=False, **own
    )
    return training.load_run(folder), results


def command(name, workdir, data, out):
    cli.dispatch([name, f"--workdir={workdir}", f"--data={data}", f"--out={out}"])


@pytest.mark.thorough_except("channels")
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["channels", "flat"])
def test_pixels_in_another_scale_or_shape_are_refused(pixels, tmp_path):
    run, _ = train(tmp_path, data=(pixels, Y))
    np.testing.assert_allclose(run.predict(pixels / 255), run.predict(pixels), atol=1e-5)
    assert run.predict(pixels / 255 + RNG.uniform(-0.2, 0.2, pixels.shape)).shape == (120, 2)
    for other in (pixels * 1.0, pixels.astype(int), pixels / 127.5 - 1):
        with pytest.raises(InputError, match="floats from 0 to 1"):
            run.predict(other)
    if pixels.ndim == 3:
        with pytest.raises(InputError, match=r"shape \[8, 8\]"):
            run.predict(pixels.reshape(-1, 4, 16))


def test_a_model_of_floats_takes_pixels_only_if_white_was_at_1(tmp_path):
    run, _ = train(tmp_path / "unit", data=(PIXELS / 255, Y))
    np.testing.assert_allclose(run.predict(PIXELS), run.predict(PIXELS / 255), atol=1e-5)

    run, _ = train(tmp_path / "raw", data=(PIXELS * 1.0, Y))
    assert run.predict(PIXELS * 1.0).shape == (120, 2)
    np.savez(file := tmp_path / "a.npz", x=PIXELS, y=Y)
    for name, out in (("predict", "p.csv"), ("evaluate", "e"), ("measure", "m")):
        with pytest.raises(InputError, match="values from 0 to 255"):
            command(name, tmp_path / "raw", file, tmp_path / out)
    with pytest.raises(InputError, match="values from 0 to 255"):
        train(tmp_path / "more", {"data.extra_tests": f"a={file}"}, data=(PIXELS * 1.0, Y))


@pytest.mark.thorough
def test_the_command_scales_by_the_pixel_range_whatever_lies_outside(tmp_path):
    np.savez(file := tmp_path / "a.npz", x=PIXELS * 1.0, y=Y)
    run, _ = train(tmp_path / "run", {"data.path": file, "data.pixel_range": (0, 100)})
    command("predict", tmp_path / "run", file, tmp_path / "p.csv")
    logits = run.apply(run.variables, run.preprocess(PIXELS / 100))
    written = pd.read_csv(tmp_path / "p.csv")["probability_1"]
    np.testing.assert_allclose(written, jax.nn.softmax(logits / run.temperature)[:, 1], atol=1e-5)


def test_integers_past_32_bits_keep_their_values(tmp_path):
    x, keys = RNG.integers(2**40, size=(120, 3)), {"data.standardize": True}
    run, _ = train(tmp_path / "integers", keys, data=(x, Y))
    plain, _ = train(tmp_path / "floats", keys, data=(x * 1.0, Y))
    np.testing.assert_array_equal(run.predict(x), plain.predict(x * 1.0))


def test_data_frames_are_read_by_name(tmp_path):
    keys = {"task": "regression", "data.standardize": True}
    targets = pd.DataFrame({"u": FRAME.a * 2, "v": FRAME.b - 50.0})
    x, y = FRAME.to_numpy(float), targets.to_numpy()
    plain, expected = train(
        tmp_path / "arrays", keys, data={"train": (x[:80], y[:80]), "test": (x[80:], y[80:])}
    )
    test = FRAME[80:].iloc[:, ::-1], targets[80:].iloc[:, ::-1]
    run, found = train(
        tmp_path / "frames", keys, data={"train": (FRAME[:80], targets[:80]), "test": test}
    )
    assert found["test_rmse"] == expected["test_rmse"]
    other = FRAME.assign(name="z").iloc[:, ::-1]
    for same in (x, other, other.convert_dtypes(), other.to_dict("list"), pa.table(other)):
        np.testing.assert_allclose(run.predict(same), plain.predict(x), atol=1e-5)

    with pytest.raises(InputError, match="column 'b', and the frame has 0"):
        run.predict(FRAME.drop(columns="b"))
    with pytest.raises(InputError, match="array of numbers"):
        run.predict(FRAME.assign(b="z"))
    with pytest.raises(InputError, match=r"frame\[features\]"):
        train(tmp_path / "whole", data=FRAME)


def test_tables_and_arrays_do_not_stand_in_for_each_other(tmp_path):
    FRAME[["a", "b"]].assign(label=Y).to_csv(table := tmp_path / "a.csv", index=False)
    np.savez(arrays := tmp_path / "a.npz", x=FRAME[["a", "b"]].to_numpy(), y=Y)
    for own, other in ((arrays, table), (table, arrays)):
        run, _ = train(folder := tmp_path / own.suffix[1:], {"data.path": own})
        for name in ("evaluate", "measure"):
            with pytest.raises(InputError, match="trained on a table's file"):
                command(name, folder, other, tmp_path / name)
        with pytest.raises(InputError, match="trained on a table's file"):
            train(tmp_path / "more", {"data.path": own, "data.extra_tests": f"a={other}"})

    gaps = FRAME[:2].assign(b=[np.nan, 1])
    np.testing.assert_array_equal(run.predict(gaps.convert_dtypes()), run.predict(gaps))


@pytest.mark.thorough
def test_texts_come_as_lists_or_frames_and_pairs_stay_pairs(tmp_path):
    pairs = pd.DataFrame({"premise": ["good", "bad"] * 20, "hypothesis": ["bad", "good 1"] * 20})
    pairs.assign(label=Y[:40]).to_csv(tmp_path / "a.csv", index=False)
    keys = {"model.pretrained": checkpoints.write(tmp_path / "bert", "bert_tiny")}
    run, _ = train(tmp_path / "run", keys | {"data.path": tmp_path / "a.csv"})
    expected = run.predict(pairs.to_numpy().tolist())
    assert not np.array_equal(run.predict(pairs.to_numpy()[:, ::-1]), expected)
    for same in (pairs.assign(label=0).iloc[:, ::-1], pairs.to_dict("list"), pairs.to_numpy()):
        np.testing.assert_array_equal(run.predict(same), expected)

    with pytest.raises(InputError, match=r"nan.*is no text"):
        run.predict(pairs.assign(premise=np.nan))
    with pytest.raises(InputError, match="trained on pairs of texts"):
        run.predict(pairs.premise)
    (tmp_path / "b.txt").write_text("good\nbad\n")
    (tmp_path / "b.csv").write_text("text,label\ngood,0\nbad,1\n")
    for name, file in (("predict", "b.txt"), ("evaluate", "b.csv")):
        with pytest.raises(InputError, match="trained on pairs of texts"):
            command(name, tmp_path / "run", tmp_path / file, tmp_path / "out.csv")
