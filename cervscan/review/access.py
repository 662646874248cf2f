"""Who may use the station. Every request passes through here."""

import getpass
import secrets
import threading
import time
from contextlib import suppress
from urllib.parse import quote, unquote

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cervscan.common.errors import CervscanError
from cervscan.review import accounts
from cervscan.review.address import Address

SIGN_IN = "/sign-in"
LARGEST_REQUEST_BYTES = 16 << 20
_LARGEST_SIGN_IN_BYTES = 4096
_SESSION_SECONDS = 12 * 3600
_NAME_COOKIE = "cervscan-reviewer"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Access:
    """Admits whoever has the link's secret or, if there are accounts, whoever has signed in."""

    def __init__(self, address: Address) -> None:
        self.address, self._secret = address, secrets.token_urlsafe(32)
        self._cookie = f"cervscan-{address.port}"  # a browser shares cookies among a host's ports
        self._sessions: dict[str, tuple[str, str, float]] = {}  # name, hash, and when it ends
        self._verifying = threading.Lock()
        if address.accounts:
            accounts.read_accounts(address.accounts)

    @property
    def link(self) -> str:
        """What to open."""
        return f"{self.address.origins[0]}/" + (
            "" if self.address.accounts else f"?token={self._secret}"
        )

    def reviewer(self, request: Request) -> str | None:
        """Return who sent a request, or None if they are not admitted."""
        token = request.cookies.get(self._cookie, "")
        if self.address.accounts:
            name, hashed, ends = self._sessions.get(token, ("", "", 0))
            with suppress(CervscanError):  # a new password or a removal ends the session
                if (
                    ends > time.time()
                    and accounts.read_accounts(self.address.accounts).get(name) == hashed
                ):
                    return name
            return None
        if not self._is_secret(token):
            return None
        with suppress(CervscanError):
            return accounts.reviewer_name(unquote(request.cookies.get(_NAME_COOKIE, "")))
        with suppress(KeyError, OSError):  # a container's user may have no name
            return getpass.getuser()
        return "reviewer"

    def sign_in(self, name: str, password: str) -> Response | None:
        """Return the response that admits a reviewer, or None for a wrong name or password."""
        response = RedirectResponse("/", 303)
        if not self.address.accounts:
            self._set(response, _NAME_COOKIE, quote(accounts.reviewer_name(name)), 400 * 86400)
            return response
        with self._verifying:  # one at a time, which bounds both guessing and memory
            account = accounts.verify(self.address.accounts, name, password)
        if account is None:
            return None
        self._sessions[token := secrets.token_urlsafe(32)] = (
            *account,
            time.time() + _SESSION_SECONDS,
        )
        self._set(response, self._cookie, token)
        return response

    def leave(self, request: Request) -> None:
        """End a session."""
        self._sessions.pop(request.cookies.get(self._cookie, ""), None)

    def guard(self, app: ASGIApp) -> ASGIApp:
        """Return an application that only admitted requests reach."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    MutableHeaders(scope=message).update(_HEADERS)
                await send(message)

            await (self._intercept(Request(scope)) or app)(scope, receive, send_with_headers)

        return guarded

    def _intercept(self, request: Request) -> Response | None:
        headers, address, path = request.headers, self.address, request.scope["path"]
        if headers.get("host", "").lower() not in address.hosts:
            return PlainTextResponse("This is not the station's address. Open its link.", 400)
        is_read = request.method in ("GET", "HEAD")
        if headers.get("origin", address.origins[0] * is_read) not in address.origins:
            return PlainTextResponse("That request came from another site.", 403)
        request.state.reviewer = reviewer = self.reviewer(request)
        length = headers.get("content-length", "")
        most = LARGEST_REQUEST_BYTES if reviewer else _LARGEST_SIGN_IN_BYTES
        if not address.accounts and self._is_secret(request.query_params.get("token", "")):
            self._set(response := RedirectResponse("/", 303), self._cookie, self._secret)
            return response
        if not (reviewer or (address.accounts and path == SIGN_IN)):
            if not address.accounts:
                return PlainTextResponse("Open the link that `cervscan review` printed last.", 401)
            if is_read and "text/html" in headers.get("accept", ""):
                return RedirectResponse(SIGN_IN, 303)
            return PlainTextResponse("You are no longer signed in. Reload the page.", 401)
        if not (is_read or (length.isdigit() and int(length) <= most)):
            return PlainTextResponse(f"That is over the limit of {most:,} bytes.", 413)
        return None

    def _is_secret(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self._secret.encode())

    def _set(self, response: Response, name: str, value: str, seconds: int | None = None) -> None:
        is_secure = self.address.origins[0].startswith("https")
        response.set_cookie(name, value, seconds, secure=is_secure, httponly=True)
