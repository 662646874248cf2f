"""The station's pages, built on the static pages' templates."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cervscan.model import bethesda
from cervscan.model.colours import Colour, class_colours
from cervscan.results import reviews
from cervscan.results.pages import render
from cervscan.results.review_log import SignOut
from cervscan.results.review_page import Tile, arrange_finding_rows, legend
from cervscan.results.summary import Summary
from cervscan.results.worklist import page_values, render_row
from cervscan.review import findings as kinds
from cervscan.review.catalogue import Catalogue
from cervscan.review.decisions import SlideDecisions
from cervscan.review.findings import Cell, Findings
from cervscan.review.scans import COARSEST_LEVEL, TILE_PX
from cervscan.review.sign_out import LONGEST_COMMENT

_PAGE_TILES = 60
_OTHER_FINDINGS = {
    "Glandular": ("AGC", "AGC-FN", "AIS", "Adenocarcinoma"),
    "Organisms": ("Trichomonas", "Candida", "Bacterial vaginosis", "Actinomyces", "Herpes", "CMV"),
    "Other": ("Endometrial cells", "Other malignancy"),
}


def page(template: str, **values: Any) -> str:
    """Fill one of the station's templates."""
    return render(template, "cervscan.review", **values)


def worklist_page(catalogue: Catalogue, warning: str | None, **values: Any) -> str:
    """Return the worklist, with each slide's review."""
    version, kept = catalogue.version, catalogue.rendered_rows
    rows = list(catalogue.rows.values())

    def rendered(macro: Callable[..., str], folder: str, summary: Summary, *rest: object) -> str:
        if (key := (folder, *rest)) not in kept:
            kept[key] = render_row(macro, folder, summary, *rest)
        return kept[key]

    states = catalogue.states(rows)
    values |= page_values(
        [(row.folder, row.summary) for row in rows], catalogue.cases, catalogue.cut_offs
    )
    values["warnings"] |= {"conclusions": warning} if warning else {}
    values["rendered"] = rendered
    tally = Counter(state.name for state in states.values())
    return page("worklist.html", states=states, tally=tally, version=version, **values)


def slide_page(
    catalogue: Catalogue,
    findings: Findings,
    history: list[SignOut],
    plane_count: int,
    problem: str | None,
    **values: Any,
) -> str:
    """Return a slide's page. `problem` says why the scan itself cannot be shown."""
    row, summary = findings.row, findings.row.summary
    listed, colours = findings.of_kind(kinds.LISTED), _colours(findings)
    case = catalogue.cases.of(summary.slide)
    return page(
        "station_slide.html",
        name=summary.slide,
        summary=summary,
        row=row,
        case=case.columns if case else {},
        finding_count=len(findings.first_gallery),
        counts=Counter(cell.name for cell in listed),
        normals=[findings.tile([cell]) for cell in findings.of_kind(kinds.NORMAL)],
        legend=legend(summary.quality) if summary.quality else [],
        colours=colours,
        other_findings=_OTHER_FINDINGS,
        categories=bethesda.CLASSES,
        history=history,
        opinions=reviews.Conclusion(history).opinions,
        longest_comment=LONGEST_COMMENT,
        plane_count=plane_count,
        problem=problem,
        slide={
            "link": row.link,
            "result": row.result,
            "stem": Path(summary.source.path).stem,
            "colours": colours,
            "normalClasses": [
                bethesda.NORMAL,
                *(summary.model.normal_classes if summary.model else ()),
            ],
            "size": summary.source.size,
            "mpp": findings.scale.x,
            "hasScan": bool(plane_count),
            "tilePx": TILE_PX,
            "coarsestLevel": COARSEST_LEVEL,
            "decisions": SlideDecisions(catalogue, findings).for_page(values["reviewer"]),
            "listed": [(cell.id, cell.name, cell.box_level0) for cell in listed],
        },
        **values,
    )


@dataclass(frozen=True)
class GalleryChoice:
    """Which tiles a page asks for."""

    show: str = "evidence"  # or "findings", "class", or "class:" and the name of one
    together: bool = True
    start: int = 0


def gallery(findings: Findings, decisions: SlideDecisions, choice: GalleryChoice) -> dict[str, Any]:
    """Return the next tiles of a gallery, each under its heading, and where to go on from.

    They reach past the first that is still to be decided, so that a review resumes there.
    """
    marked = [tile_html(findings, [cell]) for cell in decisions.unlisted() if choice.start == 0]
    if choice.show == "findings":
        rows = arrange_finding_rows(findings.first_gallery, findings.row.summary)
        headed = [(f"{title}, {count}", tile) for title, count, row in rows for tile in row]
        rendered = [(heading, _render_tile(findings, tile)) for heading, tile in headed]
        return {"tiles": rendered, "marked": marked, "next": None}
    listed, model = findings.of_kind(kinds.LISTED), findings.row.summary.model
    sections = {"Listed cells, strongest evidence first": listed}
    if choice.show != "evidence" and model:
        names = (n for n in reversed(model.classes) if choice.show in ("class", f"class:{n}"))
        sections = {name: [cell for cell in listed if cell.name == name] for name in names}
    if not choice.show.startswith("class:"):
        sections["Below the threshold"] = findings.of_kind(kinds.DOUBTFUL)
    tiles = [
        (heading, group)
        for heading, cells in sections.items()
        for group in findings.groups(cells, choice.together)
    ]
    undecided = (
        k
        for k in range(choice.start, len(tiles))
        if not all(decisions.is_decided(cell.id) for cell in tiles[k][1])
    )
    end = next(undecided, choice.start) + _PAGE_TILES
    return {
        "tiles": [
            (heading, tile_html(findings, group)) for heading, group in tiles[choice.start : end]
        ],
        "marked": marked,
        "next": end if end < len(tiles) else None,
    }


def tile_html(findings: Findings, group: list[Cell]) -> str:
    """Return one tile."""
    return _render_tile(findings, findings.tile(group))


def _render_tile(findings: Findings, tile: Tile) -> str:
    return page("tile.html", cell=tile, colours=_colours(findings))


def _colours(findings: Findings) -> dict[str, Colour]:
    return class_colours(model) if (model := findings.row.summary.model) else {}
