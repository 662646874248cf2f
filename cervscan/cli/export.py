"""`cervscan export`."""

from pathlib import Path

import click

from cervscan.cli import options


@click.command(
    short_help="Write a model as ONNX.",
    epilog=options.examples("cervscan export run/model.safetensors -o gpu.onnx --precision half"),
)
@click.argument("model", type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, metavar="FILE.onnx")
@click.option(
    "--precision",
    type=click.Choice(["float", "half", "int8"], case_sensitive=False),
    default="float",
    show_default=True,
    help="int8 is fastest on a CPU, and half on CUDA.",
)
def export(model: Path, output: Path, precision: str) -> None:
    """Write a .safetensors model as ONNX, which screens faster and needs no PyTorch."""
    if output.suffix.lower() != ".onnx":
        raise click.BadParameter(f"{output} must end in .onnx.", param_hint="-o")
    from cervscan.export.to_onnx import export as write_onnx

    output.parent.mkdir(parents=True, exist_ok=True)
    write_onnx(model, output, precision)
    click.echo(f"Wrote {output} ({precision}, {output.stat().st_size / 1e6:.1f} MB).")
