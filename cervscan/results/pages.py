"""Rendering the pages, which stand alone and work from disk."""

import base64
from functools import cache
from urllib.parse import quote

import jinja2

_OWN = "cervscan.results"


@cache
def _environment(package: str = _OWN) -> jinja2.Environment:
    loaders = list(map(jinja2.PackageLoader, (package, _OWN)))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # a run would spend longer optimising a template than filling it
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["link"] = lambda path: quote(path, errors="surrogateescape")
    environment.filters["thousands"] = "{:,}".format
    environment.filters["inline"] = data_uri
    return environment


def data_uri(image: bytes, kind: str = "jpeg") -> str:
    """Return a picture as an address that holds it."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def render(template: str, package: str = _OWN, /, **values: object) -> str:
    """Fill a template of this package or of one that builds on it, escaping all text."""
    return _environment(package).get_template(template).render(values)


def placed_review_page(page: bytes, folder: str) -> bytes:
    """Return a review page whose links lead from its folder to the worklist."""
    return page.replace(
        b'href="../index.html', b'href="' + b"../" * folder.count("/") + b"../index.html"
    )


def renamed_review_page(page: bytes, names: tuple[str, str], old_stem: str, new_stem: str) -> bytes:
    """Return a review page under its slide's new name, which its exported decisions take too."""
    for form, values in (
        ("<title>{{ x }}", names),
        ("<h1>{{ x }} <", names),
        ('"stem": {{ x|tojson }}', (old_stem, new_stem)),
    ):
        old, new = (_environment().from_string(form).render(x=x) for x in values)
        page = page.replace(old.encode(errors="replace"), new.encode(errors="replace"), 1)
    return page
