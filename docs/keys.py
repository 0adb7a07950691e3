"""Prints docs/keys.md, from the keys' declarations."""

import math

from ed_jax.config.keys import Key, Settings, declared
from ed_jax.config.ppo import PPOSettings

_INTRODUCTION = """# Config keys

`make keys` writes this page. [Configs](runs.md#configs) says how keys are set and how they combine.
You may change the keys marked † when you
[resume a run](runs.md#resuming).
"""


def _row(name: str, key: Key) -> str:
    default = str(key.default).lower() if key.kind is bool else key.default
    choices = f" One of `{'`, `'.join(key.choices)}`." if key.choices else ""
    most = f" At most {key.most:,}." if key.most < math.inf else ""
    return f"| `{name}`{' †' * key.operational} | {default} | {key.help}{choices}{most} |\n"


def page() -> str:
    """The Markdown, with a table for each trainer."""
    text = _INTRODUCTION
    for title, schema in (("Supervised training", Settings), ("PPO", PPOSettings)):
        text += f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(_row(name, key) for name, key in declared(schema).items())
    return text


if __name__ == "__main__":
    print(page(), end="")
