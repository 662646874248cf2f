"""What a model file says about itself, in the same form in safetensors and ONNX."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from cervscan.common.arrays import Mask
from cervscan.common.errors import ModelError
from cervscan.model.architecture import WINDOW_PX, Architecture

FORMAT_VERSION = 4
METADATA_KEY = "cervscan"
OVERLAP_STEP_PX = 64


@dataclass(frozen=True)
class Provenance:
    """How a model was made. It holds no name or path."""

    cervscan: str | None = None  # the version
    started_from: str | None = None  # "scratch", or the SHA-256 of a model file
    data: tuple[str, ...] = ()  # the format of each source
    training_images: tuple[str, ...] = ()  # fingerprints, with those of the models it learnt from
    training_cells: dict[str, int] = field(default_factory=dict)
    merged: dict[str, tuple[str, ...]] = field(default_factory=dict)
    epochs: int | None = None
    batch_size: int | None = None
    crop_px: int | None = None
    learning_rate: float | None = None
    seed: int | None = None
    teachers: tuple[str, ...] | None = None  # fingerprints
    dinov2: str | None = None  # the fingerprint of its weights
    diagnosed_slides: dict[str, int] | None = None  # by diagnosis; their cells are model-labelled
    validation: dict[str, float] | None = None

    def stated(self) -> dict[str, Any]:
        """Return the entries that have a value."""
        return {key: value for key, value in asdict(self).items() if value is not None}


class Classes(Protocol):
    """What a model calls cells. A result records as much."""

    @property
    def classes(self) -> tuple[str, ...]: ...
    @property
    def normal_classes(self) -> tuple[str, ...]: ...
    @property
    def merged(self) -> Mapping[str, tuple[str, ...]]: ...


@dataclass(frozen=True)
class ModelInfo:
    """Everything about a model but its weights."""

    classes: tuple[str, ...]  # least to most severe
    normal_classes: tuple[str, ...]
    mpp: float
    overlap_um: float  # what windows must share for each cell to be whole in one of them
    threshold: float  # on abnormality
    architecture: Architecture
    precision: str = "float"
    validated_on: str = "nothing"
    provenance: Provenance = field(default_factory=Provenance)
    activation_ranges: dict[str, tuple[float, ...]] = field(default_factory=dict)  # for INT8

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) and name.isprintable() and name for name in self.classes):
            raise ValueError("a class has no usable name")
        if not set(self.normal_classes) < set(self.classes):
            raise ValueError("it needs an abnormal class, and its normal ones among its classes")
        if not (0.04 <= self.mpp <= 2 and 0 <= self.threshold <= 1):
            raise ValueError("its µm/px or threshold is out of range")
        if not 0 < self.overlap_px <= WINDOW_PX // 2:
            raise ValueError("its overlap is out of range")

    @property
    def is_normal(self) -> Mask:
        """A flag for each class."""
        return np.array([name in self.normal_classes for name in self.classes])

    @property
    def merged(self) -> Mapping[str, tuple[str, ...]]:
        """The members of each class that was trained as one from several."""
        return self.provenance.merged

    @property
    def false_alarms_per_mm2(self) -> float | None:
        """Its rate on held-out negative slides at its threshold, if that was measured."""
        return (self.provenance.validation or {}).get("false_alarms_per_mm2")

    @property
    def overlap_px(self) -> int:
        """The overlap in the model's pixels, rounded up so that all windows share one grid."""
        return math.ceil(self.overlap_um / self.mpp / OVERLAP_STEP_PX - 1e-6) * OVERLAP_STEP_PX

    def to_metadata(self) -> dict[str, str]:
        """Return the entry to store in a model file."""
        stored = asdict(self) | {"provenance": self.provenance.stated()}
        return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **stored})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: Path) -> ModelInfo:
        """Read the entry stored in the model file at `path`."""
        if not metadata or METADATA_KEY not in metadata:
            raise not_a_model(path, "it has no cervscan metadata")
        try:
            stored = json.loads(metadata[METADATA_KEY])
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise ModelError(
                    f"{path}: model format {version} is newer than this release reads "
                    f"({FORMAT_VERSION}). Upgrade cervscan."
                )
            if version == 1:
                stored["architecture"]["vertex_stride"] = 16
            return msgspec.convert(stored, cls)
        except (
            AttributeError,
            KeyError,
            OverflowError,
            TypeError,
            ValueError,
            msgspec.ValidationError,
        ) as error:
            raise not_a_model(path, f"bad metadata: {error}") from error


def not_a_model(path: Path, cause: str) -> ModelError:
    """Return the error for a foreign or damaged model file."""
    return ModelError(
        f"{path}: not a whole cervscan model ({cause}). "
        "Use a file written by `cervscan train` or `cervscan export`."
    )
