"""`cervscan detect`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from cervscan.cli import options
from cervscan.screening.settings import FEWEST_CELLS, Settings


@click.command(
    short_help="Screen slides, and write a results folder.",
    epilog=options.examples(
        "cervscan detect /scans/monday -o results --cases monday.csv",
        "cervscan detect /scans/incoming -o results --watch",
        "cervscan detect field.png --mpp 0.25",
    ),
)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=options.PATH)
@options.results
@options.model
@options.engine
@options.device
@options.mpp
@click.option(
    "--override-mpp",
    type=options.MPP,
    metavar="X",
    help="µm per pixel, in place of every file's own.",
)
@options.threshold
@click.option("--all-cells", is_flag=True, help="List every candidate, normal ones too.")
@click.option(
    "--preparation",
    type=click.Choice(list(FEWEST_CELLS), case_sensitive=False),
    default="liquid-based",
    show_default=True,
    help="Sets how many cells a slide needs.",
)
@click.option(
    "--region",
    type=options.PATH,
    metavar="FILE.geojson",
    help="Screen only the areas drawn in QuPath.",
)
@click.option(
    "--cases",
    type=options.PATH,
    metavar="FILE.csv",
    help="Your own columns, such as accession, age and HPV, to show beside each slide.",
)
@click.option("--watch", is_flag=True, help="Keep running, and screen slides as they arrive.")
@click.option("--force", is_flag=True, help="Redo slides that are already done.")
@click.option(
    "--cluster", metavar="ADDRESS", help="Spread the slides over this Dask scheduler's workers."
)
@click.option(
    "--timeout",
    type=options.Number(1, 1e6),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="Give up on a slide after this long with no progress.",
)
@click.option(
    "--json",
    "prints_json",
    is_flag=True,
    help="Print each slide's row of worklist.csv as a line of JSON, and nothing else.",
)
@click.option(
    "--fail-on",
    type=click.Choice(["failed", "unreliable"], case_sensitive=False),
    default="failed",
    show_default=True,
    help="The mildest status that makes the exit status 1.",
)
@options.add_pipeline_options
def detect(
    inputs: tuple[Path, ...],
    output: Path,
    model: Path | None,
    engine: str,
    device: str,
    region: Path | None,
    cases: Path | None,
    watch: bool,
    force: bool,
    cluster: str | None,
    timeout: float,
    prints_json: bool,
    fail_on: str,
    **settings: Any,
) -> None:
    """Screen slides, plain images, or folders of them."""
    from cervscan.batch.inputs import Input, find_inputs
    from cervscan.batch.job import Job
    from cervscan.batch.run import run_batch
    from cervscan.cli.batch_display import BatchDisplay, print_outcome, print_passed_over
    from cervscan.results.cases import CaseTable

    found, drawn = find_inputs(inputs, output), None
    print_passed_over(found.passed_over)
    if region:
        from cervscan.datasets.qupath import read_region

        drawn = read_region(region).wkb
    job = Job(Settings(**settings), model and model.absolute(), engine, device, drawn, timeout)

    def screen(slides: list[Input], table: CaseTable | None) -> bool:
        with BatchDisplay(prints_json) as display:
            rows = run_batch(slides, job, output, display, force, cluster, table)
        entries = [entry for each in rows.values() for entry in each]
        if entries:
            print_outcome(entries, output, stderr=prints_json)
        return all(entry.summary.status not in ("failed", fail_on) for entry in entries)

    if watch:
        from cervscan.batch.watch import keep_screening
        from cervscan.cli.display import make_console

        with suppress(KeyboardInterrupt):
            keep_screening(inputs, output, cases, screen, make_console(stderr=True).print)
    elif not screen(found.slides, CaseTable.read(cases) if cases else None):
        raise SystemExit(1)
