"""A results folder as training data: the review station's cell decisions and sign-outs."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import shapely

from cervscan.common.errors import LabelError, SlideError
from cervscan.datasets.annotation import Annotation, Label
from cervscan.datasets.diagnoses import Diagnoses, left_out_note
from cervscan.model import bethesda
from cervscan.results import reviews
from cervscan.results.cases import Cases, patient_in
from cervscan.results.entries import survey
from cervscan.results.review_log import DATABASE, Decision, ReviewLog
from cervscan.results.summary import Summary
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide

FORMAT = "reviews"


def holds_reviews(source: Path) -> bool:
    """Whether a source is a results folder in which anything has been reviewed."""
    return (source / DATABASE).is_file() and bool(ReviewLog(source).slides())


def read_reviewed(root: Path) -> tuple[list[Annotation], Diagnoses]:
    """Return an annotation for each reviewed slide, and the categories that were signed out."""
    log, entries, cases = ReviewLog(root), survey(root), Cases.load(root)
    keys = reviews.renewed_keys(root, entries, slides := log.slides())
    concluded = reviews.conclusions(log.sign_outs(), keys)
    results = {reviews.slide_key(each): each.summary for each in entries if each.summary.model}
    filed_under, names = defaultdict(list), {keys[each.slide]: each.name for each in slides}
    for old, new in keys.items():
        filed_under[new].append(old)
    annotations, found, left_out = [], Diagnoses(), defaultdict(list)
    for key, name in names.items():
        summary, conclusion = results.get(key), concluded.get(key)
        if not summary or (why := _why_unusable(summary)):
            left_out[why if summary else "slides that have no result"].append(name)
            continue
        assert summary.source.mpp
        path, category = Path(summary.source.path), ""
        if conclusion and conclusion.is_disputed:
            left_out["sign-outs that reviewers disagree on"].append(name)
        elif conclusion and (category := conclusion.final.category):
            found.by_slide[path] = category
        if (case := cases.of(summary.slide)) is not None:
            found.patients[path] = patient_in(case.columns) or case.name
        scale = Scale(*summary.source.mpp, summary.source.mpp_source or "")
        annotation = Annotation(path, regions=[], in_qupath_frame=True, scale=scale)
        for why in _add_cells(annotation, log.decisions(filed_under[key]), category):
            left_out[why].append(name)
        if annotation.labels or category:
            annotations.append(annotation)
    for what, listed in left_out.items():
        found.notes.append(left_out_note(what, list(dict.fromkeys(listed))))
    if not annotations:
        raise LabelError(
            f"{root}: no review here can be learnt from. Decide cells or sign slides out with "
            f"`cervscan review`. {' '.join(found.notes)}"
        )
    return annotations, found


def _why_unusable(summary: Summary) -> str:
    source = summary.source
    if source.area:
        return "files with several scanned areas"
    if summary.quality and {"unread", "wrong_scale"} & set(summary.quality.codes):
        return "slides that are damaged or at the wrong scale"
    try:
        Slide.reopen(Path(source.path), None, source.fingerprint, source.size).close()
    except SlideError:
        return "slides that have moved or changed (screen their new folder into this one)"
    return ""


def _add_cells(annotation: Annotation, decisions: list[Decision], category: str) -> Iterator[str]:
    """Add a slide's decided cells. Yields why any is ignored instead."""
    for cell in reviews.decided_cells(decisions):
        if not cell.standing:
            continue
        last, name = cell.standing[-1], cell.standing[-1].name or ""
        is_overruled = category == bethesda.NORMAL and bethesda.is_lesion(name)
        if cell.is_disputed or is_overruled:
            annotation.ignored.append(shapely.box(*last.box))
            kind = (
                "cells that reviewers disagree on"
                if cell.is_disputed
                else "abnormal cells of NILM slides"
            )
            yield f"{kind}, in"
        else:
            where = f"{annotation.image.name}, decided by {last.reviewer} at {last.at}"
            annotation.labels.append(Label(name, last.box, where, plane=last.plane))
