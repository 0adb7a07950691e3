"""The config for each output of a model that may return a dict."""

import collections
from collections.abc import Mapping
from typing import Any

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError

Configs = EDConfig | Mapping[str, EDConfig]
# Something for each of a model's outputs. A lone array has the name None. JAX sorts the keys of
# a plain dict, and keeps the order of this one.
ByOutput = collections.OrderedDict[Any, Any]


class OutputConfigs:
    """The `config` argument of a measurement.

    Attributes:
      shared: one of the configs. All agree on the paths and the nodes.
    """

    def __init__(self, configs: Configs) -> None:
        self._configs = configs
        each = list(configs.values()) if isinstance(configs, Mapping) else [configs]
        if not each or not all(isinstance(config, EDConfig) for config in each):
            raise InputError("config takes an EDConfig, or a dict with one for each output.")
        self.shared: EDConfig = each[0]
        for name in ("num_paths", "num_nodes", "nodes", "path"):
            if any(getattr(config, name) != getattr(self.shared, name) for config in each):
                raise InputError(f"One pass measures all outputs, so give all the same {name}.")

    def __getitem__(self, name: Any) -> EDConfig:
        return self._configs[name] if isinstance(self._configs, Mapping) else self._configs

    def by_name(self, returned: Any) -> ByOutput:
        """Names what a model has returned, and requires a config for each part."""
        is_dict = isinstance(returned, Mapping) and len(returned) > 0
        outputs = ByOutput(returned if is_dict else {None: returned})
        self.check_names(list(outputs))
        return outputs

    def check_names(self, names: list[Any]) -> None:
        """Requires a config for each of a model's outputs. A lone array has the name None."""
        is_dict = names != [None]
        if isinstance(self._configs, Mapping) and set(self._configs) != set(names):
            raise InputError(
                f"config has the names {list(self._configs)}, but the model returns "
                f"{names if is_dict else 'one array'}. Give one config for each name, or "
                "a single config for all."
            )


def about_output(name: Any, message: str) -> str:
    """Starts a message with the output's name, if it has one."""
    return message if name is None else f"Output {name!r}: {message}"
