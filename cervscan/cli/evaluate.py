"""`cervscan evaluate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cervscan.cli import options
from cervscan.screening.settings import Settings

if TYPE_CHECKING:
    from cervscan.screening.scan import Progress


@click.command(
    short_help="Score a model, or compare two, on your own data.",
    epilog=options.examples(
        "cervscan evaluate /scans --slide-labels diagnoses.csv",
        "cervscan evaluate results --model bundled --model run/model.safetensors",
        "cervscan evaluate annotated/",
    ),
)
@click.argument("data", nargs=-1, required=True, type=options.PATH)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    default=Path("cervscan-evaluation"),
    show_default=True,
    metavar="DIR",
    help="Where the JSON and the page go.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="FILE|bundled",
    help="Give it twice to compare an old model with a new one. [default: bundled]",
)
@options.engine
@options.device
@options.mpp
@options.threshold
@click.option(
    "--slide-labels",
    type=options.PATH,
    metavar="FILE.csv",
    help="Score whole slides against this table of slides and their diagnoses.",
)
@options.add_pipeline_options
def evaluate(
    data: tuple[Path, ...],
    output: Path,
    models: tuple[str, ...],
    slide_labels: Path | None,
    engine: str,
    device: str,
    **settings: Any,
) -> None:
    """Score a model on annotated cells or on diagnosed slides, as `detect` would screen them.

    DATA is annotated data, the slides of --slide-labels, or a results folder with sign-outs.
    """
    from cervscan.batch.job import Job
    from cervscan.cli.batch_display import BatchDisplay
    from cervscan.cli.datasets import describe_datasets
    from cervscan.cli.display import Bars, make_console
    from cervscan.cli.evaluation_display import print_evaluation
    from cervscan.evaluation import run

    @contextmanager
    def scanning() -> Iterator[Progress]:
        with Bars() as bars:
            yield partial(bars.update, "", "Scanning")

    console, job = make_console(), Job(Settings(**settings), None, engine, device)
    watchers = run.Watchers(partial(describe_datasets, console=console), scanning, BatchDisplay)
    files = [None if model == "bundled" else Path(model) for model in models]
    print_evaluation(run.evaluate(data, output, files, slide_labels, job, watchers), console)
    console.print(f"Open {output / 'evaluation.html'}")
