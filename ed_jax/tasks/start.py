"""What starting from pretrained weights adds to a run."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from ed_jax import models, storage
from ed_jax.config.keys import ARCHITECTURE_KEYS, Settings
from ed_jax.config.load import override
from ed_jax.core.errors import InputError
from ed_jax.data.classes import class_key, outputs_for
from ed_jax.data.readers.class_names import distinct_names, readable_names
from ed_jax.pretrained import Pretrained, zero_shot
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.tokens import Tokenizer
from ed_jax.tasks.task import Variables

FOLDER = "pretrained"  # In a run folder: the checkpoint's files, without its weights.


def adapt_config(config: Any, pretrained: Pretrained) -> Any:
    """Sets the keys that the checkpoint decides. A ResNet takes any image size that is set."""
    values = {"model.name": pretrained.kind}
    own = {f"model.{name}": value for name, value in vars(pretrained.model).items()}
    values |= {key: own[key] for key in ARCHITECTURE_KEYS if key in own}
    if pretrained.images:
        own_size = pretrained.kind == "resnet" and config.data.image_size
        kept = ["image_size", "central_fraction"] if own_size else []
        kept += ["central_fraction"] if config.data.central_fraction != 1 else []
        kept += ["resize"] if config.data.resize != "auto" else []
        given = pretrained.images._asdict()
        values |= {f"data.{key}": value for key, value in given.items() if key not in kept}
    return override(config, values)


def build_tokenizer(config: Settings, pretrained: Pretrained | None) -> Tokenizer | None:
    """A BERT's own, or None for any other model."""
    if not pretrained or not isinstance(pretrained.model, models.Bert):
        return None
    if not 8 <= config.data.max_length <= pretrained.model.max_length:
        raise InputError(
            f"data.max_length must be from 8 to {pretrained.model.max_length} for this BERT, "
            f"not {config.data.max_length}."
        )
    return Tokenizer(pretrained.files, config.data.max_length)


def _names_file(source: str) -> epath.Path | None:
    path = storage.as_path(source) if source else None
    named = path and not path.exists() and not path.suffix
    return ModelFiles(source).find("config.json") if named else path


def named_classes(config: Settings, classes: Sequence[str]) -> tuple[str, ...]:
    """The names by which the data's classes meet a model's."""
    path = _names_file(config.data.class_names) if classes else None
    return readable_names(classes, path) if path else tuple(classes)


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """A checkpoint, and for CLIP the prompts of each class."""

    pretrained: Pretrained
    prompts: tuple[tuple[str, ...], ...] = ()
    classes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, config: Settings, pretrained: Pretrained, classes: Sequence[str]
    ) -> "StartingPoint":
        """For data with these classes."""
        if pretrained.kind != "clip":
            return cls(pretrained, classes=named_classes(config, classes))
        if config.data.num_classes > len(classes):
            raise InputError("CLIP's head has a row for each named class; set data.num_classes=0.")
        path = _names_file(config.data.class_names)
        templates = zero_shot.read_templates(config.model.prompts)
        names = (distinct_names if config.data.distinct_names else readable_names)(classes, path)
        return cls(pretrained, zero_shot.prompts_for(names, templates))

    def fingerprint(self) -> dict[str, str]:
        """Identifies it by content, so that its files can move but not change."""
        found = {"pretrained": self.pretrained.files.fingerprint()}
        if self.prompts:
            found["prompt"] = hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest()[:16]
        return found

    def save_description(self, workdir: epath.Path) -> None:
        """Keeps all that it takes to open the run, without the checkpoint."""
        self.pretrained.save_description(workdir / FOLDER)

    def variables(self) -> Variables:
        """The checkpoint's variables, with CLIP's zero-shot head."""
        variables = self.pretrained.variables()
        if self.prompts:
            variables["params"]["head"] = zero_shot.zero_shot_head(self.pretrained, self.prompts)
        return variables

    def fill(self, fresh: Variables, say: Callable[[str], None] = lambda note: None) -> Variables:
        """Its variables in place of `fresh`. In the head, classes carry over by name."""
        loaded = self.variables()
        params = fresh["params"] | loaded["params"]
        new, old = fresh["params"]["head"], loaded["params"].get("head")
        if old and not self.prompts:
            widths = len(new["bias"]), len(old["bias"])
            names = self.classes or tuple(map(str, range(widths[0])))
            rows = matching_rows(names, self.pretrained.class_names(widths[1]), widths)
            params["head"] = carry_over(old, new, rows)
            say(describe(rows, self.pretrained.files.name))

        def place(x: jax.Array, like: jax.Array) -> jax.Array:
            placed = isinstance(x, jax.Array)
            return x if placed else jax.make_array_from_process_local_data(like.sharding, x)

        return jax.tree.map(place, loaded | {"params": params}, fresh)


def matching_rows(
    new: Sequence[str], old: Sequence[str], widths: tuple[int, int]
) -> list[int | None]:
    """For each new output, the old one of its class. Numbers match only in heads of one width."""
    numbered = all(class_key(name).isdecimal() for name in new)
    rows = (
        [None] * len(new)
        if numbered and widths[0] != widths[1]
        else outputs_for(new, old, widths[1])
    )
    spare = range(len(new), widths[0])  # Outputs beyond the data's classes.
    return [*rows, *(i if widths[0] == widths[1] and i not in rows else None for i in spare)]


def carry_over(old: Any, fresh: Any, rows: Sequence[int | None]) -> Any:
    """A dense layer with the `old` weights where a row matches, and `fresh` ones elsewhere."""
    known, taken = np.array([row is not None for row in rows]), [row or 0 for row in rows]

    def blend(old: Any, fresh: Any) -> jax.Array:
        values = np.where(known, np.asarray(old)[..., taken], np.asarray(fresh))
        return jax.make_array_from_process_local_data(fresh.sharding, values)

    return jax.tree.map(blend, old, fresh)


def describe(rows: Sequence[int | None], source: str) -> str:
    """Empty if the whole head is kept."""
    kept = sum(row is not None for row in rows)
    if kept == len(rows):
        return ""
    if not kept:
        return f"The head starts afresh, as that of {source} has none of these classes by name."
    return (
        f"{kept:,} of {len(rows):,} classes start from the head of {source}, and the others afresh."
    )
