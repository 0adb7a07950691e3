"""How a config key is declared: its default, its meaning and the values that it may take."""

import dataclasses
import math
import typing
from typing import Any

from ed_jax.core.errors import InputError, check_choice, check_integer, check_number


@dataclasses.dataclass(frozen=True)
class Key:
    """The declaration of one config key.

    Attributes:
      default: the value that it has unless it is set. None means that it is derived.
      help: its meaning, as docs/keys.md shows it.
      least: the smallest number that it takes. Above 0, this holds for a tuple's items too.
      most: the largest number that it takes.
      below: a bound that its number must stay under.
      positive: whether 0 is refused.
      choices: the only texts that it takes, if there are any.
      operational: whether it only says how to run an experiment, and is no part of its identity.
      kind: the type of its values, which `keys.declared` fills in.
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
        if value is None and self.default is None:
            return
        if self.choices:
            check_choice(name, value, self.choices)
        elif isinstance(value, tuple) and self.least > 0:
            self._check_items(name, value)
        elif is_number(value):
            self._check_number(name, value)

    def _check_items(self, name: str, items: tuple[Any, ...]) -> None:
        if isinstance(self.default[0], int):
            # A tuple of counts cannot be empty, so an empty one is refused as a count of 0.
            for item in items or (0,):
                check_integer(f"Each of {name}", item, int(self.least))
        else:
            for item in items:
                check_number(f"Each of {name}", item, self.least)

    def _check_number(self, name: str, value: float) -> None:
        if isinstance(value, int):
            check_integer(name, value, int(self.least))
        check_number(name, value, below=self.below)
        if value > self.most:
            raise InputError(f"{name} can be at most {self.most}, not {value}.")
        if self.positive and not value:
            raise InputError(f"{name} must be above 0.")


def key(default: Any, help: str, **rules: Any) -> Any:
    """Declares a field of a section as a `Key`. `rules` are the further attributes of `Key`."""
    return dataclasses.field(default=default, metadata={"key": Key(default, help, **rules)})


@typing.dataclass_transform(frozen_default=True)
class Section:
    """A frozen dataclass of keys and further sections."""

    operational: typing.ClassVar[bool] = False  # True makes every key of the section operational.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


def is_number(value: Any) -> bool:
    """Whether a value is an int or a float. A bool does not count."""
    return isinstance(value, int | float) and not isinstance(value, bool)
