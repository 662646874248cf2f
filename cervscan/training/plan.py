"""Everything that is settled before training starts: data, classes, split and model."""

import hashlib
import json
from collections import ChainMap, Counter
from dataclasses import asdict, dataclass, replace

import numpy as np

import cervscan
from cervscan.common import boxes as geometry
from cervscan.common.errors import LabelError
from cervscan.common.files import fingerprint
from cervscan.datasets import reviewed
from cervscan.datasets.diagnoses import Diagnoses, read_diagnoses
from cervscan.datasets.labelled import LabelledImage
from cervscan.datasets.load import Dataset, load_dataset
from cervscan.datasets.place import Dropped
from cervscan.datasets.recognise import slides_of
from cervscan.datasets.split import split
from cervscan.datasets.taxonomy import Taxonomy, choose_taxonomy
from cervscan.model.architecture import WINDOW_PX, Architecture
from cervscan.model.info import ModelInfo, Provenance
from cervscan.model.network.detector import Detector
from cervscan.model.weights import load_model, load_replay_chunks
from cervscan.screening.merge import WHOLE_MARGIN_PX
from cervscan.training.checkpoint import CHECKPOINT_FILE, as_begun
from cervscan.training.distillation import WEIGHTS_FILE, check_teacher, not_a_teacher
from cervscan.training.replay import Replay
from cervscan.training.replay_memory import parse_chunks
from cervscan.training.settings import TrainingSettings

_DEFAULT_MPP = 0.5
_DEFAULT_THRESHOLD = 0.15  # until validation shows better; low, so that it errs towards listing


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start."""

    settings: TrainingSettings
    datasets: list[Dataset]
    dropped: Dropped
    train: list[LabelledImage]
    val: list[LabelledImage]
    info: ModelInfo  # of the model to be, but for what validation will add
    base: tuple[Detector, ModelInfo] | None
    teachers: list[tuple[Detector, ModelInfo]]
    notes: list[str]  # on the rows of the table of diagnoses that were left out
    replay_chunks: list[bytes]  # the starting model's memory, if it is valid at the new scale
    replay: Replay | None

    @property
    def val_seen_by_base(self) -> int:
        """How many validation images the starting model or a teacher was trained on."""
        seen = _seen_by(self.base, *self.teachers)
        return sum(image.fingerprint in seen for image in self.val)

    @property
    def identities(self) -> tuple[str, str]:
        """Digests of all that must be the same for a checkpoint to be resumed.

        The second is as 0.2.0 took it, which knew a slide of many files by the first alone.
        """
        images = (image for image in (*self.train, *self.val) if image.path.is_file())
        earlier = {image.fingerprint: fingerprint(image.path)[:16] for image in images}
        return self._identity({}), self._identity(earlier)

    def _identity(self, renamed: dict[str, str]) -> str:
        info = self.info
        seen = tuple(sorted(renamed.get(each, each) for each in info.provenance.training_images))
        recipe = replace(info.provenance, cervscan=None, training_images=seen).stated()
        shape = asdict(info.architecture)
        del shape["vertex_stride"]  # a checkpoint brings its own
        for name in ("stem_px", "first_deformable"):  # 0.2.0 had no such choices
            if shape[name] == getattr(Architecture, name):
                del shape[name]
        model = (info.classes, info.normal_classes, info.mpp, shape, recipe)
        digest = hashlib.sha256(json.dumps(model, sort_keys=True).encode())
        for image in (*self.train, *self.val):
            zones = [(zone.area.wkb_hex, sorted(zone.covers)) for zone in image.zones]
            described = (
                renamed.get(image.fingerprint, image.fingerprint),
                image.scale.x,
                image.scale.y,
                image.classes,
                zones,
                image.ignored.wkb_hex,
                *filter(None, [image.diagnosis]),
            )
            digest.update(json.dumps(described).encode() + image.boxes.tobytes())
        return digest.hexdigest()


def make_plan(settings: TrainingSettings) -> Plan:
    """Read and check the data, and decide what model to train on it."""
    settings = as_begun(settings)
    base = load_model(settings.base) if settings.base else None
    base_info = base[1] if base else None
    normal = (*settings.normal, *(base_info.normal_classes if base_info else ()))
    diagnoses = Diagnoses()
    if settings.slide_labels:
        named = (slides_of(source) for source in (*settings.data, *settings.val))
        diagnoses = read_diagnoses(settings.slide_labels, ChainMap(*named))
    training, validation = (
        [load_dataset(source, settings.mpp, normal, diagnoses) for source in sources]
        for sources in (settings.data, settings.val)
    )
    train, val = split(training, validation, settings.seed)
    # A reviewer's few marks of an organism must not take the place of the model's own classes.
    keeps_classes = base and not (settings.classes or settings.merged or settings.normal)
    marked = {
        i for d in training if keeps_classes and d.format == reviewed.FORMAT for i in d.images
    }
    defining = [image for image in train if image not in marked]
    taxonomy = choose_taxonomy(
        defining, base_info, settings.classes, settings.merged, settings.normal
    )
    dropped = sum((dataset.dropped for dataset in training + validation), Counter())
    train, val = ([taxonomy.apply(image, dropped) for image in side] for side in (train, val))
    _check_teachable(settings, train, taxonomy)
    if not (base or val):
        raise LabelError(f"{settings.data[0]}: no slide can be held out. Add more, or give --val.")

    mpp = settings.model_mpp or (base_info.mpp if base_info else _DEFAULT_MPP)
    teachers = [load_model(path) for path in settings.teachers]
    if settings.dinov2 and not (settings.dinov2 / WEIGHTS_FILE).is_file():
        raise not_a_teacher(settings.dinov2, "no weights")
    provenance = Provenance(
        cervscan=cervscan.__version__,
        started_from=hashlib.sha256(settings.base.read_bytes()).hexdigest()
        if settings.base
        else "scratch",
        data=tuple(dataset.format for dataset in training),
        training_images=tuple(sorted(_seen_by(base, *teachers) | {i.fingerprint for i in train})),
        training_cells=dict(Counter(name for image in train for name in image.classes)),
        merged={name: tuple(members) for name, members in taxonomy.merged.items()},
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        crop_px=settings.crop_px,
        learning_rate=settings.learning_rate,
        seed=settings.seed,
        diagnosed_slides=dict(Counter(filter(None, (image.diagnosis for image in train)))) or None,
        teachers=tuple(map(fingerprint, settings.teachers)) or None,
        dinov2=fingerprint(settings.dinov2 / WEIGHTS_FILE) if settings.dinov2 else None,
    )
    info = ModelInfo(
        classes=taxonomy.classes,
        normal_classes=taxonomy.normal,
        mpp=mpp,
        overlap_um=_overlap_um(train, mpp),
        threshold=base_info.threshold if base_info else _DEFAULT_THRESHOLD,
        architecture=base_info.architecture if base_info else settings.architecture,
        provenance=provenance,
    )
    if base_info:
        info = replace(
            info, overlap_um=max(info.overlap_um, base_info.overlap_um * (mpp == base_info.mpp))
        )
    for path, (_, teacher_info) in zip(settings.teachers, teachers, strict=True):
        check_teacher(path, teacher_info, info)
    chunks, replay = [], None
    if base and settings.base:
        if mpp == base[1].mpp and (chunks := load_replay_chunks(settings.base)):
            replay = Replay(parse_chunks(chunks, base[0], settings.base), info)
        elif not (teachers or (settings.resume and (settings.output / CHECKPOINT_FILE).exists())):
            _require_every_class(settings, info)
    datasets, notes = training + validation, diagnoses.notes
    return Plan(
        settings, datasets, dropped, train, val, info, base, teachers, notes, chunks, replay
    )


def _require_every_class(settings: TrainingSettings, info: ModelInfo) -> None:
    """Without replay, fine-tuning would forget an abnormal class that has no labelled cell."""
    counts = info.provenance.training_cells
    if missing := [c for c in info.classes if c not in info.normal_classes and not counts.get(c)]:
        raise LabelError(
            f"{settings.base}: it has no replay memory at {info.mpp:g} µm/px, so it would forget "
            f"{', '.join(missing)}, which the data has no labelled cell of. Start from the bundled "
            "model at its own scale, add such cells, or leave those classes out with --classes."
        )


def _seen_by(*models: tuple[Detector, ModelInfo] | None) -> set[str]:
    """Return the fingerprints of the images that any of some models was trained on."""
    records = (model[1].provenance for model in models if model)
    return {image for record in records for image in record.training_images}


def _check_teachable(
    settings: TrainingSettings, train: list[LabelledImage], taxonomy: Taxonomy
) -> None:
    if not any(image.classes or image.exhaustive_um2 or image.diagnosis for image in train):
        raise LabelError(f"{settings.data[0]}: no usable label is left to train on. Add some.")
    complete = any(taxonomy.covered(zone.covers).all() for image in train for zone in image.zones)
    if not (complete or settings.base):
        raise LabelError(
            f"{settings.data[0]}: no area is labelled for every class, so nothing shows what is "
            "not a cell. Mark some with Region*, or fine-tune instead of starting from scratch."
        )


def _overlap_um(images: list[LabelledImage], mpp: float) -> float:
    """Enough for nine boxes in ten. Wider ones are joined from their fragments."""
    sides = [
        geometry.sizes(image.boxes * np.tile([image.scale.x, image.scale.y], 2)) for image in images
    ]
    widest = np.vstack(sides).max(1)
    needed = (np.quantile(widest, 0.9) if len(widest) else 0) + (WHOLE_MARGIN_PX + 1) * mpp
    return round(min(float(needed), WINDOW_PX * 0.3 * mpp), 1)
