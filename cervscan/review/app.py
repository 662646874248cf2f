"""The station's routes: from a request to the module that answers it."""

import json
import threading
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
import numpy as np
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from cervscan.common.errors import CervscanError, SlideError
from cervscan.results.review_log import LogError
from cervscan.results.reviews import CONCLUSIONS
from cervscan.review import pages
from cervscan.review.access import SIGN_IN, Access
from cervscan.review.catalogue import Catalogue, NoSuchSlide, Row
from cervscan.review.decisions import Box, Change, Coordinate, SlideDecisions
from cervscan.review.findings import Findings
from cervscan.review.importing import import_decisions
from cervscan.review.scans import COARSEST_LEVEL, Scans
from cervscan.review.sign_out import Form, SignOutDesk

_SCRIPTS = {
    "leaflet.js": ("xstatic.pkg.leaflet", "data"),
    "leaflet.css": ("xstatic.pkg.leaflet", "data"),
    **dict.fromkeys(("review.js", "index.js"), ("cervscan.results", "templates")),
    **dict.fromkeys(
        ("request.js", "station.js", "viewer.js", "sign_out.js", "worklist.js"),
        ("cervscan.review", "templates"),
    ),
}
_KEPT_RESULTS = 12
_LARGEST_PICTURE_UM = 2000

_Plane = Annotated[int, msgspec.Meta(ge=0)]


class ScreenedAgain(CervscanError):
    """A page shows a result that has since been replaced."""


_STATUSES: dict[type, int] = {NoSuchSlide: 404, SlideError: 404, ScreenedAgain: 409, LogError: 503}


class _Picture(msgspec.Struct):
    id: str
    box: str
    plane: _Plane = 0


class _Place(msgspec.Struct):
    """A cell that was chosen in the viewer, or a point that was marked there."""

    id: str = ""
    x: Coordinate = 0
    y: Coordinate = 0
    plane: _Plane = 0


class Station:
    """Each public method answers a request, given with its body, in a thread of its own."""

    def __init__(self, catalogue: Catalogue, access: Access, notify: Callable[[str], None]) -> None:
        self._catalogue, self._access = catalogue, access
        self._desk, self._scans = SignOutDesk(catalogue, notify), Scans()
        self._findings: dict[tuple[str, str], Findings] = {}
        self._deciding = threading.Lock()

    def application(self) -> ASGIApp:
        """Return the routes, behind the guard."""
        routes = {
            "GET /": self.worklist,
            "GET /version": lambda request, body: _json(self._catalogue.version),
            "GET /next": self.next_slide,
            "GET /static/{name}": self.script,
            f"GET /{CONCLUSIONS}": self.conclusions,
            "POST /import": self.take_in,
            f"GET {SIGN_IN}": lambda request, body: self._sign_in_page(request),
            f"POST {SIGN_IN}": self.sign_in,
            "POST /leave": self.leave,
            "GET /slide/{row}": self.slide,
            "GET /slide/{row}/next": self.next_slide,
            "GET /slide/{row}/gallery": self.gallery,
            "GET /slide/{row}/cell": self.cell,
            "GET /slide/{row}/picture": self.picture,
            "GET /slide/{row}/coverage": self.coverage,
            "GET /slide/{row}/tile/{plane:int}/{level:int}/{x:int}/{y:int}": self.tile,
            "POST /slide/{row}/decisions": self.decide,
            "POST /slide/{row}/sign-out": self.sign_out,
        }
        table = [
            Route(path, _endpoint(answer), methods=[method])
            for route, answer in routes.items()
            for method, path in [route.split()]
        ]
        return self._access.guard(Starlette(routes=table))

    def worklist(self, request: Request, body: bytes) -> Response:
        self._catalogue.mark_open(request.state.reviewer, None)
        if self._desk.warning:
            self._desk.write_table()
        return _html(pages.worklist_page(self._catalogue, self._desk.warning, **self._who(request)))

    def next_slide(self, request: Request, body: bytes) -> Response:
        current = self._catalogue.rows.get(request.path_params.get("row", ""))
        following = self._catalogue.next_after(current, request.state.reviewer)
        return RedirectResponse(following.link if following else "/#back", 303)

    def script(self, request: Request, body: bytes) -> Response:
        if (name := request.path_params["name"]) not in _SCRIPTS:
            return Response(status_code=404)
        package, folder = _SCRIPTS[name]
        kind = "text/css" if name.endswith(".css") else "text/javascript"
        return Response(files(package).joinpath(folder, name).read_bytes(), media_type=kind)

    def conclusions(self, request: Request, body: bytes) -> Response:
        return Response(self._desk.table().encode(errors="replace"), media_type="text/csv")

    def take_in(self, request: Request, body: bytes) -> Response:
        name, reviewer = request.query_params.get("name", "the file"), request.state.reviewer
        with self._deciding:
            return _json(import_decisions(self._catalogue, self._findings_of, name, body, reviewer))

    def sign_in(self, request: Request, body: bytes) -> Response:
        form = dict(parse_qsl(body.decode(errors="replace")))
        admitted = self._access.sign_in(form.get("name", ""), form.get("password", ""))
        return admitted or self._sign_in_page(request, 401)

    def leave(self, request: Request, body: bytes) -> Response:
        self._catalogue.mark_open(request.state.reviewer, None)
        self._access.leave(request)
        return RedirectResponse(SIGN_IN, 303)

    def slide(self, request: Request, body: bytes) -> Response:
        row, plane_count, problem = self._catalogue.row(request.path_params["row"]), 0, None
        also_open = self._catalogue.open_by().get(row.key)
        self._catalogue.mark_open(request.state.reviewer, row)
        try:
            if row.summary.model:
                plane_count = self._scans.get(row.summary.source, afresh=True).plane_count
        except (CervscanError, OSError) as error:
            problem = str(error)
        findings, history = self._findings_of(row), self._desk.history(row)
        values = self._who(request) | {"also_open": also_open}
        return _html(
            pages.slide_page(self._catalogue, findings, history, plane_count, problem, **values)
        )

    def gallery(self, request: Request, body: bytes) -> Response:
        findings = self._findings_of(self._row(request))
        decisions = SlideDecisions(self._catalogue, findings)
        return _json(pages.gallery(findings, decisions, _query(request, pages.GalleryChoice)))

    def cell(self, request: Request, body: bytes) -> Response:
        findings, place = self._findings_of(self._row(request)), _query(request, _Place)
        cells = SlideDecisions(self._catalogue, findings).cells
        point = np.array([place.x, place.y])
        cell = cells.get(place.id) or findings.mark(point, place.plane, list(cells.values()))
        return _json(pages.tile_html(findings, [cell]))

    def picture(self, request: Request, body: bytes) -> Response:
        findings, wanted = self._findings_of(self._row(request)), _query(request, _Picture)
        if wanted.id in findings.pictures:
            return _jpeg(findings.pictures[wanted.id])
        box = np.array(msgspec.json.decode(f"[{wanted.box}]", type=Box))
        if np.ptp(box.reshape(2, 2), axis=0).max() * findings.scale.x > _LARGEST_PICTURE_UM:
            raise CervscanError("That is too large for a cell.")
        return _jpeg(self._scans.get(findings.row.summary.source).picture(box, wanted.plane))

    def coverage(self, request: Request, body: bytes) -> Response:
        return _jpeg(self._findings_of(self._row(request)).coverage_map)

    def tile(self, request: Request, body: bytes) -> Response:
        place, source = request.path_params, self._row(request).summary.source
        level = min(place["level"], COARSEST_LEVEL)
        jpeg = self._scans.get(source).tile(level, place["x"], place["y"], place["plane"])
        return _jpeg(jpeg) if jpeg else Response(status_code=204)

    def decide(self, request: Request, body: bytes) -> Response:
        """A page also sends no changes, to keep its slide open and fetch others' decisions."""
        findings, reviewer = self._findings_of(self._row(request)), request.state.reviewer
        self._catalogue.mark_open(reviewer, findings.row)
        if changes := msgspec.json.decode(body, type=list[Change]):
            with self._deciding:
                SlideDecisions(self._catalogue, findings).record(changes, reviewer)
        return _json(SlideDecisions(self._catalogue, findings).for_page(reviewer))

    def sign_out(self, request: Request, body: bytes) -> Response:
        row = self._row(request)
        self._desk.sign(row, msgspec.json.decode(body, type=Form), request.state.reviewer)
        return _json(f"{row.link}/next")

    def _row(self, request: Request) -> Row:
        """Return the row that a page shows. Its folder may hold another result by now."""
        row = self._catalogue.row(request.path_params["row"])
        if request.query_params.get("result") != row.result:
            raise ScreenedAgain("This slide has been screened again. Reload the page.")
        return row

    def _findings_of(self, row: Row) -> Findings:
        key = (row.id, row.result)
        findings = self._findings.get(key) or Findings(self._catalogue.root, row)
        kept = [each for each in list(self._findings.items()) if each[0] != key]
        self._findings = dict([*kept, (key, findings)][-_KEPT_RESULTS:])
        return findings

    def _who(self, request: Request) -> dict[str, Any]:
        return {"reviewer": request.state.reviewer, "has_accounts": self._access.address.accounts}

    def _sign_in_page(self, request: Request, status: int = 200) -> Response:
        return _html(
            pages.page("sign_in.html", is_refused=status != 200, **self._who(request)), status
        )


def _endpoint(
    answer: Callable[[Request, bytes], Response],
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            body = (
                await request.body() if request.method == "POST" else b""
            )  # only its size is bounded
            return await run_in_threadpool(answer, request, body)
        except (CervscanError, OSError, msgspec.DecodeError) as error:
            status = _STATUSES.get(type(error), 503 if isinstance(error, OSError) else 400)
            if "text/html" in request.headers.get("accept", ""):
                return _html(pages.page("error.html", message=str(error)), status)
            return Response(str(error).encode(errors="replace"), status, media_type="text/plain")

    return endpoint


def _query[Parsed](request: Request, kind: type[Parsed]) -> Parsed:
    return msgspec.convert(dict(request.query_params), kind, strict=False)


def _html(text: str, status: int = 200) -> Response:
    return Response(text.encode(errors="replace"), status, media_type="text/html")


def _json(value: object) -> Response:
    return Response(json.dumps(value), media_type="application/json")


def _jpeg(content: bytes) -> Response:
    return Response(content, media_type="image/jpeg")
