"""The declaration of a config key, with its check."""

import dataclasses
import functools
import math
import typing
from typing import Any

from ed_jax.core.errors import InputError, check_choice, check_integer, check_number


@dataclasses.dataclass(frozen=True)
class Key:
    """A key. Numbers, and the numbers in a tuple, are finite and lie within the bounds given.

    An `operational` key says how to run an experiment, and is no part of its identity.
    """

    default: Any
    help: str
    least: float = 0
    most: float = math.inf
    below: float = math.inf
    positive: bool = False
    choices: tuple[str, ...] = ()
    operational: bool = False
    kind: Any = None

    def check(self, name: str, value: Any) -> None:
        """Refuses a value that is wrong whatever the other keys are."""
        if self.choices:
            check_choice(name, value, self.choices)
        elif isinstance(value, tuple) and self.least > 0:
            whole = isinstance(self.default[0], int)
            for item in value or (0,) * whole:
                check: Any = check_integer if whole else check_number
                check(f"Each of {name}", item, self.least)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            if isinstance(value, int):
                check_integer(name, value, int(self.least))
            check_number(name, value, below=self.below)
            if value > self.most:
                raise InputError(f"{name} can be at most {self.most}, not {value}.")
            if self.positive and not value:
                raise InputError(f"{name} must be above 0.")


def key(default: Any, help: str, **rules: Any) -> Any:
    """Declares a field of a section as a `Key`."""
    return dataclasses.field(default=default, metadata={"key": Key(default, help, **rules)})


@typing.dataclass_transform(frozen_default=True)
class Section:
    """A frozen dataclass of keys and further sections."""

    operational: typing.ClassVar[bool] = False  # For all of its keys.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


@functools.cache
def declared(section: Any, prefix: str = "") -> dict[str, Key]:
    """Every key of a class of settings, by its dotted name."""
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(section):
        if isinstance(field.default, Section):
            keys |= declared(typing.cast(Any, field.type), f"{prefix}{field.name}.")
        else:
            own = field.metadata["key"]
            kind = typing.get_args(field.type)[0] if own.default is None else type(own.default)
            operational = own.operational or section.operational
            keys[prefix + field.name] = dataclasses.replace(own, kind=kind, operational=operational)
    return keys
