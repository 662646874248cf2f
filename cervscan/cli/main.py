"""The `cervscan` command. Each subcommand imports its libraries only when it runs."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

import cervscan
from cervscan.cli import options
from cervscan.cli.config import load_config
from cervscan.cli.cut_off import cut_off
from cervscan.cli.demo import demo
from cervscan.cli.detect import detect
from cervscan.cli.evaluate import evaluate
from cervscan.cli.export import export
from cervscan.cli.info import info
from cervscan.cli.review import account, review
from cervscan.cli.train import train
from cervscan.common.errors import CervscanError, missing_extra


class _Commands(click.Group):
    """Turns what a user can mend into a short message."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CervscanError as error:
            raise _failure(str(error)) from error
        except ModuleNotFoundError as error:
            raise _failure(str(missing_extra(error))) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _failure(
                f"{error.filename or 'cervscan'}: {error.strerror or error}. "
                "Check the path, its permissions and the free space, and run the command again."
            ) from error


def _failure(message: str) -> click.ClickException:
    from cervscan.cli.display import printable

    if log_file := click.get_current_context().meta.get("cervscan.log_file"):
        with Path(log_file.name).open("a", encoding="utf-8") as log:  # its command has closed it
            log.write(f"Error: {printable(message)}\n")
    return click.ClickException(printable(message))


@click.group(
    cls=_Commands,
    commands=[account, cut_off, demo, detect, evaluate, export, info, review, train],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=options.examples(
        "cervscan demo",
        "cervscan detect /scans/monday -o results",
        "cervscan review results",
        "cervscan train results -o run",
    ),
)
@click.option(
    "--config",
    type=options.PATH,
    metavar="FILE.toml",
    callback=load_config,
    expose_value=False,
    help="Defaults for the options, under a heading for each command.",
)
@click.version_option(cervscan.__version__, prog_name="cervscan")
def main() -> None:
    """Screen whole-slide images of cervical cytology. For research, not for diagnosis."""
    # Our own threads fill every core, and NumPy's matrices here are tiny.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # our own error says what is wrong
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
