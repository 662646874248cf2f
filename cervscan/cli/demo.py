"""`cervscan demo`."""

from pathlib import Path

import click

from cervscan.cli import options
from cervscan.cli.detect import detect

_SIDE_PX, _ABNORMAL_CELLS = 8192, 24


@click.command(
    short_help="Draw a synthetic slide, and screen it.",
    epilog=options.examples("cervscan demo -o demo", "cervscan review demo"),
)
@options.results
@click.pass_context
def demo(context: click.Context, output: Path) -> None:
    """Draw a small synthetic slide, screen it, and say where the report is."""
    from cervscan.common.files import mark_as_ours
    from cervscan.slides.synthetic import draw_smear, write_slide

    slide = output / "demo" / "synthetic.tiff"
    if not slide.exists():
        slide.parent.mkdir(parents=True, exist_ok=True)
        mark_as_ours(slide.parent, slide.name)
        write_slide(slide, draw_smear(_SIDE_PX, _ABNORMAL_CELLS)[0])
    click.echo(
        f"{slide} is a synthetic slide with {_ABNORMAL_CELLS} cells drawn as abnormal. "
        "It says nothing about accuracy."
    )
    context.invoke(detect, inputs=(slide,), output=output, force=True)
