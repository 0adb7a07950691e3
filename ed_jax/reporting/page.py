"""The report: `report` measures a model, and `Report` is its page."""

import functools
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jinja2
import matplotlib
import numpy as np

from ed_jax import storage
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.core.measuring.configs import Configs
from ed_jax.core.measuring.estimate import CONVERGED_TAIL, EDByClass
from ed_jax.core.measuring.models import ModelFn
from ed_jax.reporting import figures
from ed_jax.reporting.reading import Reading, explain, measure
from ed_jax.reporting.subject import Subject

MAX_DETAILED, _MAX_CURVES, _MAX_PAIRS = 4, len(figures.COLOURS), 10


class Report:
    """A page about one model or several. It shows in a notebook, and needs no network.

    Attributes:
      readings: for each model, its `estimate`, its `ranking` form, the `linear` model's ED, and
        what else the page shows.
    """

    def __init__(self, readings: Sequence[Reading], title: str, notes: Sequence[str] = ()) -> None:
        self.readings, self._title, self._notes = readings, title, notes

    @functools.cached_property
    def html(self) -> str:
        """The whole page."""
        return _template().render(self._content, whole=True)

    def save(self, path: storage.PathLike) -> None:
        """Writes one HTML file. It replaces no file but one that ed_jax wrote."""
        file = storage.as_path(path)
        storage.write_own(file.parent, {file.name: self.html.encode(errors="replace")})

    def _repr_html_(self) -> str:
        return _template().render(self._content, whole=False)

    def __repr__(self) -> str:
        return "\n".join(f"{reading.name}: {reading.estimate}" for reading in self.readings)

    @functools.cached_property
    def _content(self) -> dict[str, Any]:
        readings, draw = self.readings, figures.address
        trained = [r for r in readings if sum("ed" in row for row in r.history) > 1]
        with matplotlib.rc_context(figures.STYLE):
            return {
                "title": self._title,
                "notes": self._notes,
                "readings": readings,
                "config": readings[0].estimate.config,
                "converged": CONVERGED_TAIL,
                "spectra": draw(figures.spectra(readings[:_MAX_CURVES])),
                "history": trained and draw(figures.history(trained[:_MAX_CURVES])),
                "details": [_details(r) for r in readings if r.paths][:MAX_DETAILED],
                "ratio": _ratio,
            }


@functools.cache
def _template() -> jinja2.Template:
    text = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = lambda x, digits=3: f"{float(x):#.{digits}g}".rstrip(".")
    return environment.from_string(text)


def _ratio(reading: Reading) -> float | None:
    """Its ED over the linear model's, on the paths that both have."""
    if not reading.linear or not reading.linear.mean > 0:
        return None
    kept = reading.linear.kept
    ed = np.nansum(reading.estimate.per_path[: len(kept)] * kept) / kept.sum()
    return float(ed / reading.linear.mean)


def _details(reading: Reading) -> dict[str, Any]:
    table, draw = reading.by_class, figures.address
    few = table and 1 < len(table.classes) <= figures.MAX_CLASSES
    return {
        "reading": reading,
        "paths": [(path, draw(figures.path(path, reading))) for path in reading.paths],
        "classes": table and few and draw(figures.classes(table)),
        "pairs": table and _highest_pairs(table),
        "layers": reading.layers and draw(figures.layers(reading)),
    }


def _highest_pairs(table: EDByClass) -> list[tuple[Any, ...]]:
    cells = np.argwhere(np.triu(table.num_paths))
    highest = cells[np.argsort(-table.mean[*cells.T], kind="stable")[:_MAX_PAIRS]]
    return [(*table.classes[cell], *(column[*cell] for column in table[1:])) for cell in highest]


def report(
    apply_fn: ModelFn,
    params: Any,
    data: Any,
    key: jax.Array,
    *,
    labels: Any = None,
    class_names: Sequence[str] = (),
    image_shape: Sequence[int] | None = None,
    history: Sequence[Mapping[str, Any]] = (),
    title: str = "Effective degree",
    output_name: str | None = None,
    config: Configs = EDConfig.for_measuring(),
    **options: Any,
) -> Report:
    """Measures a model, and explains the number on one page. See docs/reading.md.

    Args:
      apply_fn: as for `measure_ed`. If it returns a dict, the page is about one entry, which it
        names, and has a bar for each.
      params: as for `measure_ed`.
      data: its `source`.
      key: a PRNG key.
      labels: a class for each example. By default, those that a classifier predicts.
      class_names: for the classes' numbers, which are those of the outputs.
      image_shape: that of an input as a picture, if the model takes it flat.
      history: rows with a `step` and an `ed`, as in a run's `metrics.jsonl`.
      title: the page's.
      output_name: that entry. By default it is `logits`, or else the one that the model computes
        last. A model on the host without `logits` needs it.
      config: as for `measure_ed`.
      **options: the others of `measure_ed`, such as `embed`, `where` and `on_host`.

    Returns:
      The page, which shows in a notebook. `.save("report.html")` writes it.
    """
    columns = [str(name) for name in getattr(data, "column_names", getattr(data, "columns", ()))]
    subject = Subject(apply_fn, params, data, options)
    if labels is not None:
        labels = np.asarray(labels)
        fractional = labels.dtype.kind == "f" and (labels != labels.round()).any()
        if labels.shape != (len(subject.examples),) or fractional:
            raise InputError(
                f"labels need one class for each of the {len(subject.examples):,} examples, not "
                f"{labels.dtype}{list(labels.shape)}. For regression, leave them out."
            )
        labels = labels.astype({"f": int, "O": str}.get(labels.dtype.kind, labels.dtype))
    reading = explain(
        measure(subject, key, config, "this model", output_name),
        subject,
        key,
        labels=labels,
        class_names=class_names,
        column_names=columns,
        image_shape=image_shape,
    )
    return Report([reading._replace(history=history)], title)
