"""The progress bar of a run."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm


def start_bar(step: int, total_steps: int, shown: bool) -> tqdm:
    """Opens a bar at `step`, after saying why the next step may be slow to come."""
    if shown and step:
        print(f"Resuming from step {step:,} of {total_steps:,}.", flush=True)
    if shown and step < total_steps:
        print("Compiling the step, which can take minutes for a large model.", flush=True)
    return tqdm(
        initial=step,
        total=total_steps,
        unit="step",
        disable=not shown,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        maxinterval=60,
    )


def show_metrics(bar: tqdm, metrics: Mapping[str, Any], names: Sequence[str]) -> None:
    """Shows the named metrics beside the bar, as far as they have a value yet."""
    texts = {name: f"{metrics[name]:.3g}" for name in names if name in metrics}
    bar.set_postfix(texts, refresh=False)
