"""The default split keeps together what would otherwise give a test label away."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ed_jax import InputError
from ed_jax.data.datasets import load_dataset
from ed_jax.data.spec import DataSpec
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.problem import Problems
from ed_jax.training.scores import jackknife


def rows_of(tmp_path, frame, name="t.csv", **keys):
    """Saves a frame with its row numbers as the target, and loads it.

    Returns:
      The numbers of the frame's rows in each split, and the data set.
    """
    frame = frame.assign(target=np.arange(len(frame)))
    if name.endswith(".parquet"):
        frame.to_parquet(tmp_path / name)
    else:
        frame.to_csv(tmp_path / name, index=False)
    dataset = load_dataset(DataSpec(path=str(tmp_path / name), task="regression", **keys))
    (mean,), (scale,) = dataset.encoding["targets"].values()
    rows = {
        split: np.rint(source.labels[:, 0] * scale + mean).astype(int)
        for split, source in dataset.splits.items()
    }
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(frame)))
    return rows, dataset


def noise(count=240):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(count, 2)), columns=["u", "v"])


def apart(rows, values):
    """Tells whether no value occurs in the rows of two splits."""
    sets = [set(np.asarray(values)[split_rows]) for split_rows in rows.values()]
    return sum(map(len, sets)) == len(set.union(*sets))


def input_columns(dataset):
    return [c["name"] for c in dataset.encoding["columns"] if "left out" not in c["use"]]


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("patient_id", "P{}".format),
        ("subjectID", int),
        ("Patient", int),
        ("tag", "cow-{}".format),
        ("visit", "{:x}e9-ab-c0ffee00".format),
    ],
)
@pytest.mark.parametrize("count", [30, 400])  # Many rows for each, or mostly one.
def test_rows_with_one_id_stay_together_and_it_is_no_input(tmp_path, name, spell, count):
    ids = [spell(i) for i in np.random.default_rng(1).integers(count, size=240)]
    rows, dataset = rows_of(tmp_path, noise().assign(**{name: ids}))
    assert apart(rows, ids)
    assert input_columns(dataset) == ["u", "v"]
    assert 30 < len(rows["test"]) < 66
    assert f"The split is by group: examples with the same {name} stay together." in dataset.notes
    pairs = set(zip(dataset.groups["test"], np.array(ids)[rows["test"]], strict=True))
    assert len(pairs) == len(set(dataset.groups["test"])) == len({row_id for _, row_id in pairs})


def test_ids_that_cannot_split_stay_inputs_unless_asked(tmp_path):
    frame = noise().assign(site_id=np.arange(240) % 5, user_id=np.arange(240) // 10)
    frame["item_id"] = np.arange(240) % 11  # With the users, it would join all rows.
    rows, dataset = rows_of(tmp_path, frame)
    assert apart(rows, frame.user_id)
    assert input_columns(dataset) == ["u", "v", "site_id", "item_id"]
    rows, dataset = rows_of(tmp_path, frame, group_column="site_id")
    assert apart(rows, frame.site_id)
    assert "site_id" not in input_columns(dataset)
    rows, dataset = rows_of(tmp_path, frame, split="random")
    assert not apart(rows, frame.user_id)
    assert not dataset.groups


def test_copies_stay_together_whatever_their_row_numbers(tmp_path):
    frame = pd.concat([noise(60)] * 4).assign(id=np.arange(240), kind=list("abc") * 80)
    assert apart(rows_of(tmp_path, frame)[0], frame.u)


def test_a_few_categories_repeat_by_nature(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).choice(list("abc"), (240, 3)), columns=[*"uvw"])
    assert (
        "The split is random, as nothing links the examples." in rows_of(tmp_path, frame)[1].notes
    )


@pytest.mark.parametrize("shape", [(3,), (200,), (5, 5, 3)])
def test_copies_in_arrays_stay_together(tmp_path, shape):
    x = np.tile(np.random.default_rng(0).random((40, *shape)), (3, *[1] * len(shape)))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(120) % 2)
    for dataset in (
        load_dataset(DataSpec(path=str(tmp_path / "a.npz"))),
        Problems(data=(x, np.arange(120) % 2)).load(DataSpec()),
        Problems(data=list(zip(x, np.arange(120) % 2, strict=True))).load(DataSpec()),
    ):
        sets = [{s[i][0].tobytes() for i in range(len(s))} for s in dataset.splits.values()]
        assert sum(map(len, sets)) == 40


def test_copies_of_a_photo_stay_together(tmp_path):
    for i in range(60):
        folder = tmp_path / "ab"[i % 2]
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (i % 20, 0, 0)).save(folder / f"{i}.png")
    splits = load_dataset(DataSpec(path=str(tmp_path))).splits.values()
    assert sum(len({s[i][0] for i in range(len(s))}) for s in splits) == 20


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%M", None]
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_table_in_date_order_holds_out_its_last_days(tmp_path, form, step):
    days = pd.date_range("1999-11-01", periods=80).repeat(3)[::step]
    frame = noise().assign(when=days.strftime(form) if form else days)
    rows, dataset = rows_of(tmp_path, frame, "t.csv" if form else "t.parquet")
    train, validation, test = (days[split_rows] for split_rows in rows.values())
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert len(test) == 48
    assert input_columns(dataset) == ["u", "v"]
    assert len(set(dataset.groups["test"])) == 10


def test_hours_order_a_days_rows(tmp_path):
    times = pd.date_range("2020-01-01", periods=240, freq="5min")
    rows, _ = rows_of(tmp_path, noise().assign(at=times.strftime("%m/%d/%Y %I:%M %p")))
    assert rows["test"].tolist() == list(range(192, 240))


def test_a_date_in_three_columns(tmp_path):
    days = pd.date_range("2020-10-01", periods=240)
    rows, _ = rows_of(tmp_path, noise().assign(day=days.day, month=days.month, year=days.year))
    assert rows["test"].tolist() == list(range(192, 240))


def test_time_in_no_order_counts_only_when_named(tmp_path):
    order = np.random.default_rng(0).permutation(240)
    frame = noise().assign(
        born=pd.date_range("1950", periods=240)[order], month=np.arange(240) % 12
    )
    assert not rows_of(tmp_path, frame)[1].groups
    assert order[rows_of(tmp_path, frame, time_column="born")[0]["test"]].min() == 192
    assert rows_of(tmp_path, noise(), split="time")[0]["test"].min() == 192
    with pytest.raises(InputError, match="no id repeats"):
        rows_of(tmp_path, frame, split="group")
    with pytest.raises(InputError, match="line 2: kind is no date"):
        rows_of(tmp_path, frame.assign(kind="a"), time_column="kind")


@pytest.mark.parametrize("by", ["day", "store_id"])
@pytest.mark.parametrize("late_openers", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_groups_in_time_share_no_period_whatever_their_targets(tmp_path, by, late_openers, shared):
    rng = np.random.default_rng(0)
    day, store = np.divmod(np.arange(60 * 20), 20)
    walks = rng.normal(size=(60, 20)).cumsum(axis=0)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=60)[day], "store_id": store})
    frame = frame.assign(u=np.arange(1200) + 0.5, target=walks[day, 0 if shared else store] + store)
    opening_day = store if late_openers else 0
    is_open = day >= opening_day
    frame[is_open].sort_values([by, "day"]).to_csv(tmp_path / "t.csv", index=False)
    dataset = load_dataset(DataSpec(path=str(tmp_path / "t.csv"), task="regression"))
    (u,) = (column for column in dataset.encoding["columns"] if column["name"] == "u")
    rows = {
        k: (x.inputs[:, 0] * u["scale"] + u["mean"]).astype(int) for k, x in dataset.splits.items()
    }
    assert apart(rows, store)
    first_held = min(day[rows[name]].min() for name in ("validation", "test"))
    assert day[rows["train"]].max() < first_held
    unused = is_open.sum() - sum(map(len, rows.values()))
    assert any(f"{unused:,} rows are not used" in note for note in dataset.notes)


def test_groups_in_python():
    x = np.arange(120.0)[:, None]
    ids = np.arange(120) // 10
    dataset = Problems(data=(x, np.arange(120) % 2), groups=ids).load(DataSpec())
    assert apart({k: s.inputs[:, 0].astype(int) for k, s in dataset.splits.items()}, ids)
    with pytest.raises(InputError, match="one id for each of the 120"):
        Problems(data=(x, np.arange(120) % 2), groups=ids[1:]).load(DataSpec())


def test_the_jackknife_leaves_out_whole_groups():
    groups = np.arange(40) // 10
    metrics = {"loss": groups * 1.0, "confidence": np.ones(40), "classes": np.full(40, 2)}
    metrics |= {"actual": np.ones(40, int), "predicted": (groups > 0).astype(int)}
    dataset = jackknife(Classification(None, 2), metrics, ["accuracy"], groups)
    np.testing.assert_allclose(sorted(dataset["accuracy"]), [2 / 3, 2 / 3, 2 / 3, 1])
