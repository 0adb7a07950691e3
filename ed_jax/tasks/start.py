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
from ed_jax.config.keys import Settings
from ed_jax.config.load import override
from ed_jax.core.errors import InputError
from ed_jax.data.classes import class_key, outputs_for
from ed_jax.data.readers.class_names import distinct_names, readable_names
from ed_jax.pretrained import Pretrained, zero_shot
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.tokens import Tokenizer
from ed_jax.tasks import decided
from ed_jax.tasks.task import Variables

FOLDER = "pretrained"  # In a run folder: the checkpoint's files, without its weights.


def adapt_config(config: Any, pretrained: Pretrained) -> Any:
    """Returns a copy of a config that describes a checkpoint, to use it without training.

    It gets the checkpoint's architecture, and its way of preparing images where the config leaves
    that open. A run that trains gets the same from `Problems.resolve`.
    """
    values = decided.by_checkpoint(pretrained) | decided.preprocessing(config, pretrained)
    return override(config, values)


def build_tokenizer(config: Settings, pretrained: Pretrained | None) -> Tokenizer | None:
    """Returns the tokenizer of a pretrained BERT, or None for any other model."""
    if not pretrained or not isinstance(pretrained.model, models.Bert):
        return None
    model = pretrained.model
    max_length = config.data.max_length
    if not 8 <= max_length <= model.longest_text:
        raise InputError(
            f"data.max_length must be from 8 to {model.longest_text} for this BERT, "
            f"not {max_length}."
        )
    return Tokenizer(pretrained.files, max_length, model.vocab_size, model.num_segments > 1)


def _names_file(source: str) -> epath.Path | None:
    """Finds the file that `data.class_names` names: a path, or a model's list of labels."""
    if not source:
        return None
    path = storage.as_path(source)
    names_a_model = not path.exists() and not path.suffix
    return ModelFiles(source).find("config.json") if names_a_model else path


def named_classes(config: Settings, classes: Sequence[str]) -> tuple[str, ...]:
    """Returns the names by which the data's classes are matched with a model's."""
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
        """Builds the starting point of a run whose data has these classes."""
        if pretrained.kind != "clip":
            return cls(pretrained, classes=named_classes(config, classes))
        if config.data.num_classes > len(classes):
            raise InputError("CLIP's head has a row for each named class; set data.num_classes=0.")
        path = _names_file(config.data.class_names)
        templates = zero_shot.read_templates(config.model.prompts)
        if config.data.distinct_names:
            names = distinct_names(classes, path)
        else:
            names = readable_names(classes, path)
        return cls(pretrained, zero_shot.prompts_for(names, templates))

    def fingerprint(self) -> dict[str, str]:
        """Hashes the weights and the prompts, so that their files can move but not change."""
        hashes = {"pretrained": self.pretrained.files.fingerprint()}
        if self.prompts:
            hashes["prompt"] = hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest()[:16]
        return hashes

    def save_description(self, workdir: epath.Path) -> None:
        """Keeps all that it takes to open the run, without the checkpoint."""
        self.pretrained.save_description(workdir / FOLDER)

    def variables(self) -> Variables:
        """Reads the checkpoint's variables, with CLIP's zero-shot head."""
        variables = self.pretrained.variables()
        if self.prompts:
            variables["params"]["head"] = zero_shot.zero_shot_head(self.pretrained, self.prompts)
        return variables

    def fill(self, fresh: Variables, say: Callable[[str], None] = lambda note: None) -> Variables:
        """Returns the checkpoint's variables in place of `fresh`, and on the same devices.

        In the head, classes carry over by name. `say` is told if any start afresh.
        """
        loaded = self.variables()
        params = {name: loaded["params"].get(name, x) for name, x in fresh["params"].items()}
        fresh_head = fresh["params"]["head"]
        old_head = loaded["params"].get("head")
        if old_head and not self.prompts:
            new_width, old_width = len(fresh_head["bias"]), len(old_head["bias"])
            new_names = self.classes or tuple(map(str, range(new_width)))
            old_names = self.pretrained.class_names(old_width)
            rows = matching_rows(new_names, old_names, new_width, old_width)
            params["head"] = carry_over(old_head, fresh_head, rows)
            say(describe_head(rows, self.pretrained.files.name))

        def place(x: jax.Array, like: jax.Array) -> jax.Array:
            if isinstance(x, jax.Array):
                return x
            return jax.make_array_from_process_local_data(like.sharding, x)

        return jax.tree.map(place, loaded | {"params": params}, fresh)


def matching_rows(
    new_names: Sequence[str], old_names: Sequence[str], new_width: int, old_width: int
) -> list[int | None]:
    """Returns for each output of a new head the old head's output of the same class, or None.

    Classes that have only numbers for names match only between heads of the same width.
    """
    same_width = new_width == old_width
    numbered = all(class_key(name).isdecimal() for name in new_names)
    rows: list[int | None] = [None] * len(new_names)
    if same_width or not numbered:
        rows = list(outputs_for(new_names, old_names, old_width))
    # An output beyond the data's classes keeps its old row, unless a class has taken that.
    spare_outputs = range(len(new_names), new_width)
    spare_rows = [i if same_width and i not in rows else None for i in spare_outputs]
    return rows + spare_rows


def carry_over(old: Any, fresh: Any, rows: Sequence[int | None]) -> Any:
    """Returns a dense layer with the `old` weights where a row matches, and else `fresh` ones."""
    is_matched = np.array([row is not None for row in rows])
    old_rows = [row or 0 for row in rows]

    def blend(old: Any, fresh: Any) -> jax.Array:
        values = np.where(is_matched, np.asarray(old)[..., old_rows], np.asarray(fresh))
        return jax.make_array_from_process_local_data(fresh.sharding, values)

    return jax.tree.map(blend, old, fresh)


def describe_head(rows: Sequence[int | None], source: str) -> str:
    """Says how many classes start from the head of `source`. If all do, the text is empty."""
    kept = sum(row is not None for row in rows)
    if kept == len(rows):
        return ""
    if not kept:
        return f"The head starts afresh, as that of {source} has none of these classes by name."
    return (
        f"{kept:,} of {len(rows):,} classes start from the head of {source}, and the others afresh."
    )
