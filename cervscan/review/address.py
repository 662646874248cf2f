"""Where the station listens, and the addresses by which browsers may reach it."""

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from cervscan.common.errors import CervscanError


@dataclass(frozen=True)
class Address:
    """The options of `cervscan review`. Those that would expose patients' data are refused."""

    host: str = "127.0.0.1"
    port: int = 0  # 0 takes any that is free
    accounts: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    name: str | None = None  # this computer's, as the certificate has it
    proxy: str | None = None  # the address of a proxy that provides TLS

    def __post_init__(self) -> None:
        is_protected = self.accounts and (self.certificate or self.proxy)
        if (self.proxy or not self.is_loopback) and not is_protected:
            raise CervscanError(
                f"{self.proxy or self.host}: other computers could reach patients' data there. "
                "Give --accounts, and either --certificate or --proxy."
            )
        if (self.key or self.name) and not self.certificate:
            raise CervscanError("--key and --name go with a certificate. Give --certificate too.")
        if self.proxy:
            parts = urlsplit(self.proxy)
            if parts.scheme != "https" or not parts.hostname or parts.path.strip("/"):
                raise CervscanError(f"{self.proxy}: give the proxy as https://NAME, with no path.")

    @property
    def is_loopback(self) -> bool:
        """Whether only this computer can connect."""
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    @property
    def origins(self) -> list[str]:
        """What a browser's address may begin with. The first is the one to give out."""
        return [_origin(self.proxy)] if self.proxy else self._direct

    @property
    def hosts(self) -> set[str]:
        """The Host headers to accept. A proxy may pass on the browser's, or send its own."""
        return {urlsplit(origin).netloc for origin in (*self.origins, *self._direct)}

    @property
    def _direct(self) -> list[str]:
        own = socket.gethostname() if self.host in ("0.0.0.0", "::", "") else self.host
        names = filter(None, [self.name, own, "localhost" * self.is_loopback])
        scheme = "https" if self.certificate else "http"
        return [_origin(f"{scheme}://{f'[{n}]' if ':' in n else n}:{self.port}") for n in names]


def _origin(url: str) -> str:
    """Write it as a browser does."""
    return (
        url.lower().rstrip("/").removesuffix(":443" if url.lower().startswith("https") else ":80")
    )
