"""`cervscan review` and `cervscan account`."""

from pathlib import Path
from typing import Any

import click

from cervscan.cli import options


@click.command(
    short_help="Review and sign out slides in a browser.",
    epilog=options.examples(
        "cervscan review results",
        "cervscan review results --host 0.0.0.0 --port 8443 --accounts accounts.json \\",
        "    --certificate lab.pem --key lab.key --name review.lab.example",
    ),
)
@click.argument("folder", metavar="DIR", type=options.PATH)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: a free one]"
)
@click.option("--accounts", type=options.PATH, metavar="FILE", help="From `cervscan account`.")
@click.option("--certificate", type=options.PATH, metavar="FILE", help="For TLS, in PEM form.")
@click.option("--key", type=options.PATH, metavar="FILE", help="The certificate's private key.")
@click.option("--name", help="This computer's name in the certificate. [default: its host name]")
@click.option("--proxy", metavar="https://NAME", help="The address of a proxy that provides TLS.")
def review(folder: Path, **given: Any) -> None:
    """Serve a results folder as a review station, and print its link.

    Only this computer can reach it by default. Any other --host needs --accounts, and either
    --certificate or --proxy.
    """
    from cervscan.cli.display import make_console
    from cervscan.review.address import Address

    address, console = Address(**given), make_console(stderr=True)

    from cervscan.review.server import serve

    def announce(link: str) -> None:
        console.print("Open this link in a browser. Ctrl-C stops the station.")
        click.echo(link)

    serve(folder, address, announce, console.print)


@click.command(
    short_help="Add or remove a reviewer's account.",
    epilog=options.examples('cervscan account accounts.json "Ada Okafor"'),
)
@click.argument("file", type=options.PATH)
@click.argument("name")
@click.option("--remove", is_flag=True, help="Remove the account. Its decisions stay in the log.")
def account(file: Path, name: str, remove: bool) -> None:
    """Add a reviewer to a file of accounts, or change their password.

    Keep the file outside the results folder, which may be copied and sent.
    """
    from cervscan.review.accounts import set_account

    password = (
        None if remove else click.prompt("Password", hide_input=True, confirmation_prompt=True)
    )
    set_account(file, name, password)
