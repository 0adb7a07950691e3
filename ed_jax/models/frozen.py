"""Says which of a model's layers are frozen, by their paths."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A set of paths, such as `("block_0", "query", "kernel")`. Test one with `path in frozen`.

    Attributes:
      prefixes: each freezes the paths that begin with it. Its parts are joined by `/` or `.`.
      all_but: if there are any, every top-level layer but these is frozen.
    """

    prefixes: tuple[str, ...] = ()
    all_but: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.all_but)

    def __contains__(self, path: Any) -> bool:
        if self.all_but and not (path and path[0] in self.all_but):
            return True
        return any(has_prefix(path, prefix) for prefix in self.prefixes)


def has_prefix(path: Sequence[object], prefix: str) -> bool:
    """Whether a path begins with a prefix, in which `*` stands for any text.

    Numbers match whole, so `block_1` is not `block_10`.

    >>> [has_prefix(("stage_0", layer, "scale"), "*norm") for layer in ("norm_1", "conv_1")]
    [True, False]
    """
    pattern = re.escape(prefix.replace(".", "/")).replace(r"\*", ".*")
    if prefix[-1:].isdigit():
        pattern += r"(?!\d)"
    text = "/".join(map(str, path)).replace(".", "/") + "/"
    return re.match(pattern, text) is not None
