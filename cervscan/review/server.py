"""Running the station."""

import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import uvicorn

from cervscan.common.errors import CervscanError
from cervscan.review.access import Access
from cervscan.review.address import Address
from cervscan.review.app import Station
from cervscan.review.catalogue import Catalogue


def serve(
    root: Path, address: Address, announce: Callable[[str], None], notify: Callable[[str], None]
) -> None:
    """Serve a results folder until interrupted. `announce` is given the link once it works."""
    catalogue, stop = Catalogue(root), threading.Event()
    with _listen(address) as listener:
        access = Access(replace(address, port=listener.getsockname()[1]))
        config = uvicorn.Config(
            Station(catalogue, access, notify).application(),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,  # it would hold the link's secret
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
            ssl_certfile=address.certificate,
            ssl_keyfile=address.key,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise CervscanError(
                f"{address.certificate}: no certificate with its key ({error.strerror}). "
                "Give both as PEM files, with --certificate and --key."
            ) from error
        threading.Thread(target=catalogue.follow, args=(stop, notify), daemon=True).start()
        announce(access.link)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
        stop.set()


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise CervscanError(
            f"{address.host}:{address.port}: cannot listen there ({error.strerror}). "
            "Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it, each small answer would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
