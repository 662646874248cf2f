"""Whether a model lists so many cells on a lab's slides that it needs adapting."""

from collections.abc import Iterable
from statistics import median

from cervscan.results.summary import Summary

_MIN_SLIDES = 2
_MIN_SPECIMEN_MM2 = 1
_RATE_FACTOR = 5  # times the validated rate
_MIN_RATE_PER_MM2 = 3


def format_misfit_warning(summaries: Iterable[Summary], results_directory: str) -> str | None:
    """Return a warning if most slides list far more cells than their model's validated rate."""
    rates = [
        (sum(summary.counts.values()) / summary.quality.specimen_mm2, validated)
        for summary in summaries
        if (validated := summary.validated_false_alarms_per_mm2) is not None
        if summary.counts and summary.quality and summary.quality.specimen_mm2 >= _MIN_SPECIMEN_MM2
    ]
    excessive = [pair for pair in rates if pair[0] > max(_RATE_FACTOR * pair[1], _MIN_RATE_PER_MM2)]
    if len(excessive) < _MIN_SLIDES or 2 * len(excessive) <= len(rates):
        return None
    observed, validated = map(median, zip(*excessive, strict=True))
    return (
        f"{len(excessive):,} of {len(rates):,} slides list about {observed:.0f} cells per mm², and "
        f"the model was validated at {validated:.2g} on negative slides. Unless most of these "
        "slides are abnormal, the model does not fit this lab. Sign out a few negative slides, "
        f"and adapt it: cervscan train {results_directory} -o adapted"
    )
