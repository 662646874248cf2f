"""The choices that shape a training run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cervscan.common.errors import TrainingError
from cervscan.model.architecture import SIZES, Architecture
from cervscan.model.files import bundled_model

SCRATCH_RATE = 6e-3


@dataclass(frozen=True)
class TrainingSettings:
    """One run. See docs/training.md for each."""

    data: tuple[Path, ...]
    output: Path
    val: tuple[Path, ...] = ()
    slide_labels: Path | None = None  # a table of diagnoses
    base: Path | None = None  # the model to fine-tune; None starts from scratch
    architecture: Architecture = field(default_factory=Architecture)  # from scratch only
    teachers: tuple[Path, ...] = ()  # model files
    dinov2: Path | None = None  # a folder
    mpp: float | None = None  # of images that state none
    model_mpp: float | None = None
    classes: tuple[str, ...] = ()
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    normal: tuple[str, ...] = ()
    epochs: int = 40
    batch_size: int = 16  # over all processes
    crop_px: int = 256
    learning_rate: float = 1e-3
    seed: int = 0
    device: str = "auto"
    resume: bool = False

    @classmethod
    def with_defaults(
        cls, start: str | None, size: str | None, without: Collection[str], **given: Any
    ) -> TrainingSettings:
        """Fine-tune the bundled model, unless another start or a new network is asked for."""
        if (size or without) and start not in (None, "scratch"):
            raise TrainingError(
                "--size and --without make a new network, so they cannot go with --from MODEL."
            )
        defaults: dict[str, Any] = {"base": Path(start) if start else bundled_model()}
        if size or without or start == "scratch":
            architecture = replace(
                SIZES[size or "small"],
                mlf_snet="mlf-snet" not in without,
                clffs_hc="clffs-hc" not in without,
            )
            defaults = {"architecture": architecture, "learning_rate": SCRATCH_RATE}
        return cls(**defaults | {key: value for key, value in given.items() if value is not None})
