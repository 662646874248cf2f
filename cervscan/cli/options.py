"""Options and types that several commands share."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cervscan.common.cores import THREADS_VARIABLE

PATH = click.Path(path_type=Path, readable=False)


class Number(click.FloatRange):
    """A range that NaN is not in."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


MPP = Number(0.04, 40)


def examples(*lines: str) -> str:
    """Return the end of a command's help, which click must not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _device(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value.lower()):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda or cuda:N.")
    return value.lower()


def _store_in_context(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    """`make_console` reads these."""
    context.meta[f"cervscan.{parameter.name}"] = value


def _limit_threads(context: click.Context, parameter: click.Parameter, count: int | None) -> None:
    if count:
        os.environ[THREADS_VARIABLE] = str(count)
        context.call_on_close(lambda: os.environ.pop(THREADS_VARIABLE))


def add_pipeline_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add --quiet, --log-file and --threads, which the command's function does not receive."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _store_in_context}
    for add_option in (
        click.option(
            "--threads",
            type=click.IntRange(1),
            metavar="N",
            help="Use at most N cores.",
            expose_value=False,
            callback=_limit_threads,
        ),
        click.option(
            "--log-file",
            type=click.File("a", "utf-8", lazy=False),
            metavar="FILE",
            help="Append all messages to FILE.",
            **shared,
        ),
        click.option("--quiet", is_flag=True, help="Print only failures and errors.", **shared),
    ):
        command = add_option(command)
    return command


device = click.option(
    "--device",
    default="auto",
    callback=_device,
    metavar="auto|cpu|cuda[:N]",
    help="Where to compute.",
)
engine = click.option(
    "--engine",
    type=click.Choice(["auto", "onnx", "torch"], case_sensitive=False),
    default="auto",
    help="What runs the network; auto is the fastest that works.",
)
model = click.option(
    "--model", type=PATH, help="A .safetensors or .onnx model. [default: the bundled one]"
)
mpp = click.option(
    "--mpp", type=MPP, metavar="X", help="µm per pixel, for files that state none or an absurd one."
)
threshold = click.option(
    "--threshold",
    type=Number(0, 1),
    metavar="P",
    help="The abnormality from which a cell is listed. [default: the model's]",
)
results = click.option(
    "-o",
    "--output",
    type=PATH,
    default=Path("cervscan-results"),
    show_default=True,
    metavar="DIR",
    help="The results folder.",
)
