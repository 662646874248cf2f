"""The candidates that mining keeps of one diagnosed slide."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cervscan.common.files import write_atomically
from cervscan.screening.detections import Detections


@dataclass(frozen=True)
class CandidateCache:
    """What is kept of one diagnosed slide."""

    suspects: Detections  # in descending order of abnormality
    normals: Detections
    windows: int  # that were not bare glass

    def save(self, path: Path) -> None:
        """Write it, with no pickle."""
        columns = {
            f"{side}.{name}": column
            for side in ("suspects", "normals")
            for name, column in vars(getattr(self, side)).items()
        }
        np.savez(content := io.BytesIO(), format_version=1, windows=self.windows, **columns)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> CandidateCache:
        """Read what `save` wrote."""
        with np.load(path) as stored:
            suspects, normals = (
                Detections(**{n.partition(".")[2]: stored[n] for n in stored if n.startswith(side)})
                for side in ("suspects", "normals")
            )
            return cls(suspects, normals, int(stored["windows"]))
