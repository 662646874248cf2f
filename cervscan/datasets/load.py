"""From a source on disk to checked, labelled images."""

import gc
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cervscan.common.errors import LabelError
from cervscan.datasets import reviewed
from cervscan.datasets.annotation import Annotation
from cervscan.datasets.diagnoses import Diagnoses, left_out_note, list_names
from cervscan.datasets.labelled import Coverage, LabelledImage
from cervscan.datasets.options import SourceOptions, read_options
from cervscan.datasets.place import Dropped, LeftOut, place
from cervscan.datasets.recognise import recognise
from cervscan.model import bethesda


@dataclass(frozen=True)
class Dataset:
    """One source's images, and what was left out of it."""

    source: Path
    format: str
    images: list[LabelledImage]
    dropped: Dropped
    conflicts: list[str]
    unannotated_images: int
    notes: Sequence[str] = ()  # on anything else that was left out


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of parsed values would be searched for cycles again and again, and have none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_dataset(
    source: Path,
    mpp: float | None = None,
    normal: Collection[str] = (),
    table: Diagnoses | None = None,
) -> Dataset:
    """Recognise and read a source.

    `mpp` is for images whose scale nothing else states, and `normal` names normal classes
    other than NILM. A slide in a `table` of diagnoses needs no annotations.
    """
    table = table or Diagnoses()
    diagnoses = {path: each for path, each in table.by_slide.items() if path.is_relative_to(source)}
    if not diagnoses and reviewed.holds_reviews(source):
        return _load_reviews(source)
    with _collector_paused():
        found = recognise(source, bool(diagnoses))
    options = read_options(found.root)
    annotations = _one_per_image(found.annotations)
    negative = {
        i
        for i in [*found.other_images, *annotations]
        if options.is_negative(i.relative_to(found.root)) or diagnoses.get(i) == bethesda.NORMAL
    }
    for image in {*negative, *diagnoses}:
        annotations.setdefault(image, Annotation(image, regions=[]))
    coverage = _coverage(options, list(annotations.values()), normal)
    left_out = LeftOut()
    images = []
    for image, annotation in sorted(annotations.items()):
        name = image.relative_to(found.root)
        patient = options.patient_of(name)
        if options.patient and not patient:
            raise LabelError(f"{image}: `patient` in cervscan.toml does not match it. Mend either.")
        patient = patient or table.patients.get(image)
        # Roboflow marks its augmented copies of one image so.
        annotation.group = patient or annotation.group or str(image.resolve()).split(".rf.")[0]
        annotation.group_is_guess &= not patient
        annotation.known_mpp = options.mpp or annotation.known_mpp or mpp
        covers = "abnormal" if annotation.abnormal_only and options.exhaustive is None else coverage
        placed = place(annotation, covers, image in negative, left_out)
        if diagnoses.get(image) == bethesda.NORMAL and any(map(bethesda.is_lesion, placed.classes)):
            raise LabelError(
                f"{image}: its diagnosis is negative, but it has abnormal labels. Mend either."
            )
        images.append(replace(placed, diagnosis=diagnoses.get(image)))
    if not images:
        raise LabelError(f"{source}: it has no labelled image. Check that the files are whole.")
    unannotated = len(set(found.other_images) - annotations.keys())
    notes = []
    if unread := [path.relative_to(found.root).as_posix() for path in found.unread_files]:
        notes.append(left_out_note(f"{len(unread):,} files that were not read as labels", unread))
    if empty := [path.name for path, annotation in annotations.items() if not annotation.has_file]:
        notes.append(f"{len(empty):,} images have no label file, so no cells: {list_names(empty)}.")
    dropped, conflicts = left_out.dropped, left_out.conflicts
    return Dataset(source, found.format, images, dropped, conflicts, unannotated, notes)


def _load_reviews(root: Path) -> Dataset:
    annotations, signed = reviewed.read_reviewed(root)
    left_out, images = LeftOut(), []
    for annotation in sorted(annotations, key=lambda each: each.image):
        diagnosis = signed.by_slide.get(annotation.image)
        annotation.group = signed.patients.get(annotation.image, str(annotation.image))
        placed = place(annotation, "none", diagnosis == bethesda.NORMAL, left_out)
        images.append(replace(placed, diagnosis=diagnosis))
    return Dataset(
        root, reviewed.FORMAT, images, left_out.dropped, left_out.conflicts, 0, signed.notes
    )


def _one_per_image(annotations: list[Annotation]) -> dict[Path, Annotation]:
    by_image: dict[Path, Annotation] = {}
    for annotation in annotations:
        first = by_image.setdefault(annotation.image, annotation)
        if first is not annotation:
            sides = (
                f" ({first.part} and {annotation.part})" if first.part != annotation.part else ""
            )
            raise LabelError(f"{annotation.image}: it is annotated twice{sides}. Keep one.")
    return by_image


def _coverage(
    options: SourceOptions, annotations: list[Annotation], normal: Collection[str]
) -> Coverage:
    """A source whose exhaustive areas have no normal label says nothing about normal cells."""
    if isinstance(options.exhaustive, list):
        return frozenset(bethesda.standard_name(str(name)) for name in options.exhaustive)
    vouching = (each for each in annotations if each.regions != [] and not each.abnormal_only)
    names = {str(label.name) for annotation in vouching for label in annotation.labels}
    has_normals = bool(_keys(names) & _keys([bethesda.NORMAL, *normal]))
    return options.exhaustive or ("all" if has_normals else "abnormal")


def _keys(names: Iterable[str]) -> set[str]:
    return {bethesda.class_key(name) for name in names}
