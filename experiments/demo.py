"""Trains a tiny ViT on digits without and with ED, and shows what ED did.

    ed-jax demo

--config.KEY=VALUE changes both runs. The same command resumes.
"""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import ed_jax

from . import command

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    folders, results = {}, {}
    for name, settings in configs.items():
        run = prepare(settings)
        folders[name] = workdir / default_workdir(run.record)[0].name
        print(f"Training {name}, in {folders[name]}", flush=True)
        results[name] = follow(run, folders[name], progress=True)

    test = run.problem.dataset.splits["test"]
    examples = [run.problem.pipeline.read(test, index) for index in range(min(len(test), 100))]
    storage.write_own(workdir, {"demo.png": plots.to_png(_figure(folders, examples))})
    print(f"\n{'':<12}{'train':>8}{'test':>8}   ED")
    for name, result in results.items():
        ed = f"{result['ed']:.2f} ± {result['ed_stderr']:.2f}" if "ed" in result else "not measured"
        print(f"{name:<12}{result['train_accuracy']:>8.1%}{result['test_accuracy']:>8.1%}   {ed}")
    print(f"\nPicture: {workdir / 'demo.png'}")


def _figure(folders: dict[str, Any], examples: list[tuple[np.ndarray, int]]) -> "Figure":
    """Both runs over time, and both models between the first two test examples that differ."""
    from ed_jax import plots, training
    from ed_jax.runs.log import read_metrics

    start, start_label = examples[0]
    end, end_label = next((pair for pair in examples if pair[1] != start_label), examples[-1])
    alphas = np.linspace(0, 1, 101)
    figure, (accuracy, degree, *paths) = plots.new_axes(4, width=3.2, height=3.2)
    for (name, folder), ax, color in zip(folders.items(), paths, ("0.4", "C3"), strict=True):
        rows = read_metrics(folder)
        plots.plot_metric(rows, "validation_accuracy", ax=accuracy, label=name, color=color)
        plots.plot_metric(rows, "ed", ax=degree, label=name, color=color)

        run = training.load_run(folder)
        ends = run.preprocess(np.stack([end, start]))
        points = ed_jax.interpolate(ends[0], ends[1], jax.numpy.asarray(alphas))
        probabilities = jax.nn.softmax(jax.jit(run.apply)(run.variables, points))
        names = {label: f"class {run.class_names[label]}" for label in (start_label, end_label)}
        plots.plot_path_outputs(alphas, probabilities, names, ax=ax)
        ax.set(title=f"One path, {name}", ylabel="probability", ylim=(-0.03, 1.03))
    accuracy.set_title("Validation accuracy")
    degree.set_title("Measured ED")
    return figure


if __name__ == "__main__":
    command.run(main)
