"""Screen whole-slide images of cervical cytology. For research, not for diagnosis."""

from importlib import import_module
from typing import TYPE_CHECKING

from cervscan.common.errors import CervscanError, LabelError, ModelError, SlideError

if TYPE_CHECKING:
    from cervscan.api import Screener, detect, detect_many, evaluate, load, train
    from cervscan.results.load import Result
    from cervscan.screening.detections import Detections
    from cervscan.screening.pipeline import Screening

__version__ = "0.4.0"
__all__ = [
    "CervscanError",
    "Detections",
    "LabelError",
    "ModelError",
    "Result",
    "Screener",
    "Screening",
    "SlideError",
    "detect",
    "detect_many",
    "evaluate",
    "load",
    "train",
]

_HOMES = {
    "Screener": "cervscan.api",
    "detect": "cervscan.api",
    "detect_many": "cervscan.api",
    "evaluate": "cervscan.api",
    "load": "cervscan.api",
    "train": "cervscan.api",
    "Detections": "cervscan.screening.detections",
    "Result": "cervscan.results.load",
    "Screening": "cervscan.screening.pipeline",
}


def __getattr__(name: str) -> object:
    """Import the heavy libraries on first use, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'cervscan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
