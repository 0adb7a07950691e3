"""Writes a run's weights as safetensors, with its config.

    ed-jax export --workdir=runs/A --out=my_model

It needs the `pretrained` extra, and writes model.safetensors, config.json and ed_jax.json.

- A timm ResNet loads with timm.create_model("local-dir:my_model", pretrained=True).
- A pretrained ViT, BERT or CLIP loads with transformers' from_pretrained. CLIP's text tower is the
  source's, which must be at hand, and head.safetensors acts on the normalised image features.
- Anything else loads with safetensors.numpy.load_file, by the variables' paths joined with dots.
  Regression's values are standardised, by `dataset.encoding.targets`.
"""

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.RunParser("export", __doc__)
    parser.add_argument("--out", required=True, help="the folder to write")
    flags = parser.parse_args(argv)
    command.set_up_process()

    from ed_jax import storage, training
    from ed_jax.analysis.export import export_run

    run = training.load_run(flags.workdir, flags.step, model=flags.model)
    out = storage.as_path(flags.out)
    how_to_load = export_run(run, storage.as_path(flags.workdir), out)
    print(f"Written to {out}. To load it:\n\n    {how_to_load}")


if __name__ == "__main__":
    command.run(main)
