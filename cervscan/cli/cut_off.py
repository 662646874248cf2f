"""`cervscan cut-off`."""

from pathlib import Path

import click

from cervscan.cli import options


@click.command(
    "cut-off",
    short_help="Save the priority from which slides are reviewed first.",
    epilog=options.examples(
        "cervscan cut-off 40",
        "cervscan cut-off 25 --model run/model.safetensors --results results",
        "cervscan cut-off --remove",
    ),
)
@click.argument("priority", required=False, type=options.Number(0, 100))
@options.model
@click.option(
    "--qc",
    type=options.Number(0, 100),
    default=10,
    show_default=True,
    metavar="PERCENT",
    help="How many of the slides below it to draw for quality control.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="For that draw.")
@click.option("--remove", is_flag=True, help="Remove the model's cut-off.")
@click.option(
    "--results", type=options.PATH, metavar="DIR", help="A results folder to mark straight away."
)
def cut_off(
    priority: float | None,
    model: Path | None,
    qc: float,
    seed: int,
    remove: bool,
    results: Path | None,
) -> None:
    """Save a priority cut-off for a model. Choose it from `cervscan evaluate --slide-labels`.

    From then on, worklists mark the slides at or above it "review first", with any that failed or
    are unreliable. No slide is ever called negative.
    """
    from cervscan.cli.display import make_console
    from cervscan.engines.select import load_engine
    from cervscan.model.files import model_digests
    from cervscan.results.cut_offs import CutOff, CutOffs, settings_file
    from cervscan.results.load import read_entries
    from cervscan.results.store import Store

    if remove == (priority is not None):
        raise click.UsageError("Give either a PRIORITY or --remove.")
    load_engine(model, device="cpu")  # refuses a file that is no model
    console, digests = make_console(), model_digests(model)
    used = {each.summary.model for each in read_entries(results)} if results else set()
    if results and not any(each and each.sha256 in digests for each in used):
        raise click.UsageError(f"{results} was screened with another model. Name it with --model.")
    CutOffs.save(digests, CutOff(priority, qc / 100, seed))
    if results:
        with Store(results, console.print):
            pass  # it writes the worklist as it closes
    what = "No cut-off" if remove else f"A cut-off of {priority:g}"
    console.print(f"{what} for {model or 'the bundled model'}. Saved in {settings_file()}")
