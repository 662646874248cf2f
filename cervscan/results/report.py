"""From a screening to the files of its result."""

import time
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as updated

import cervscan
from cervscan.results import summary as stored
from cervscan.results.findings_table import build_finding_rows, format_findings
from cervscan.results.review_page import review_page
from cervscan.results.tables import geojson, table
from cervscan.screening.pipeline import Screening
from cervscan.slides.slide import Slide


def report(screening: Screening, slide: Slide) -> stored.Report:
    """Render a slide's results in memory. It must have been screened with pictures."""
    started, summary, ids = time.perf_counter(), _summary(screening), screening.ids()
    findings = build_finding_rows(screening)
    files = {
        stored.GEOJSON: geojson(screening, ids),
        stored.CSV: table(screening, ids).encode(errors="replace"),
        stored.FINDINGS: format_findings(findings).encode(errors="replace"),
        stored.REVIEW: review_page(screening, summary, findings, slide).encode(errors="replace"),
    }
    seconds = {"screening": screening.seconds, "reports": time.perf_counter() - started}
    summary = updated(summary, seconds={stage: round(s, 3) for stage, s in seconds.items()})
    return stored.Report(summary, files, screening.area_count)


def _summary(screening: Screening) -> stored.Summary:
    scan, model = screening.scan, screening.model
    rate = model.false_alarms_per_mm2
    by_plane = np.bincount(scan.planes[scan.screened], minlength=screening.plane_count)
    return stored.Summary(
        format_version=stored.FORMAT_VERSION,
        slide=stored.area_name(screening.path.name, screening.area),
        status=screening.status,
        reason=screening.reason,
        priority=screening.priority,
        source=stored.Source(
            path=str(screening.path.absolute()),
            fingerprint=screening.fingerprint,
            reader=screening.reader,
            size=screening.size,
            origin=screening.origin,
            mpp=(screening.scale.x, screening.scale.y),
            mpp_source=screening.scale.source,
            area=screening.area,
            to_qupath=screening.frame.matrix,
        ),
        counts=screening.counts,
        listed=len(screening.detections),
        findings=screening.first_gallery.totals if screening.first_gallery else None,
        validated_false_alarms_per_mm2=rate if screening.threshold >= model.threshold else None,
        quality=screening.quality,
        windows=stored.Windows(len(scan.corners), int(by_plane.sum()), tuple(by_plane.tolist())),
        model=stored.ModelRecord(
            screening.model_sha256,
            model.classes,
            model.normal_classes,
            model.mpp,
            model.validated_on,
            dict(model.merged),
        ),
        engine=screening.engine,
        settings=replace(screening.settings, threshold=screening.threshold),
        version=cervscan.__version__,
        finished=stored.now(),
        run_key=None,
        files={},
    )
