"""Trains a tiny ViT on digits without and with ED, and shows what ED did.

    ed-jax demo

--config.KEY=VALUE changes both runs. The same command resumes.
"""

from typing import TYPE_CHECKING, Any

import ed_jax

from . import command

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Example = tuple[Any, int]  # An image and its label.


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("demo", __doc__)
    parser.add_argument("--workdir", default="runs/demo", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process()

    from ed_jax import plots, storage, training
    from ed_jax.runs.folder import default_workdir
    from ed_jax.runs.loop import follow
    from ed_jax.training.train import prepare

    config = training.override(training.load_config("digits_vit"), overrides)
    configs = {"without ED": training.override(config, {"ed.weight": 0}), "with ED": config}
    workdir = storage.as_path(flags.workdir)
    storage.check_own(workdir / "demo.png")
    folders = {}
    results = {}
    for name, run_config in configs.items():
        run = prepare(run_config)
        folders[name] = workdir / default_workdir(run.record)[0].name
        print(f"Training {name}, in {folders[name]}", flush=True)
        results[name] = follow(run, folders[name], progress=True)

    test = run.problem.dataset.splits["test"]
    examples = [run.problem.pipeline.read(test, index) for index in range(min(len(test), 100))]
    storage.write_own(workdir, {"demo.png": plots.to_png(_figure(folders, examples))})
    _print_table(results)
    print(f"\nPicture: {workdir / 'demo.png'}")


def _print_table(results: dict[str, Any]) -> None:
    print(f"\n{'':<12}{'train':>8}{'test':>8}   ED")
    for name, result in results.items():
        ed = f"{result['ed']:.2f} ± {result['ed_stderr']:.2f}" if "ed" in result else "not measured"
        print(f"{name:<12}{result['train_accuracy']:>8.1%}{result['test_accuracy']:>8.1%}   {ed}")


def _figure(folders: dict[str, Any], examples: list[Example]) -> "Figure":
    """Draws both runs over time, and both models between two examples of different classes."""
    from ed_jax import plots
    from ed_jax.runs.log import read_metrics

    start = examples[0]
    of_other_classes = (example for example in examples if example[1] != start[1])
    end = next(of_other_classes, examples[-1])

    figure, (accuracy_ax, ed_ax, *path_axes) = plots.new_axes(4, width=3.2, height=3.2)
    colors = ("0.4", "C3")
    for (name, folder), path_ax, color in zip(folders.items(), path_axes, colors, strict=True):
        rows = read_metrics(folder)
        plots.plot_metric(rows, "validation_accuracy", ax=accuracy_ax, label=name, color=color)
        plots.plot_metric(rows, "ed", ax=ed_ax, label=name, color=color)
        _plot_path(folder, start, end, path_ax)
        path_ax.set(title=f"One path, {name}", ylabel="probability", ylim=(-0.03, 1.03))
    accuracy_ax.set_title("Validation accuracy")
    ed_ax.set_title("Measured ED")
    return figure


def _plot_path(folder: Any, start: Example, end: Example, ax: "Axes") -> None:
    """Plots a run's class probabilities along the straight path between two examples."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    from ed_jax import plots, training

    start_image, start_label = start
    end_image, end_label = end
    run = training.load_run(folder)
    alphas = np.linspace(0, 1, 101)
    ends = run.preprocess(np.stack([end_image, start_image]))  # The first is at α = 1.
    points = ed_jax.interpolate(ends[0], ends[1], jnp.asarray(alphas))
    probabilities = jax.nn.softmax(jax.jit(run.apply)(run.variables, points))
    names = {label: f"class {run.class_names[label]}" for label in (start_label, end_label)}
    plots.plot_path_outputs(alphas, probabilities, names, ax=ax)


if __name__ == "__main__":
    command.run(main)
