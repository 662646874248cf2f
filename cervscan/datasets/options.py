"""What a source says about itself in `cervscan.toml`."""

import re
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path

from cervscan.common.text import blaming, number, read_text, spelling_key

_KINDS = ("all", "abnormal", "none")


@dataclass(frozen=True)
class SourceOptions:
    """Each is optional; see docs/data.md."""

    mpp: float | None = None
    exhaustive: str | list[str] | None = None  # "all", "abnormal", "none" or class names
    negative: list[str] | None = None  # patterns of the slides known to have no abnormal cell
    patient: str | None = None  # a regular expression that finds the patient in a slide's path
    diagnoses: dict[str, str] | None = None  # the lab's own wordings, in a table beside this file

    def is_negative(self, name: Path) -> bool:
        """Whether a slide, named by its path in the source, is known to be negative."""
        return any(name.match(pattern) for pattern in self.negative or ())

    def patient_of(self, name: Path) -> str | None:
        """Return the expression's group, or its whole match, in a slide's path."""
        found = re.search(self.patient, name.as_posix()) if self.patient else None
        return found and found[found.lastindex or 0]


def read_options(root: Path) -> SourceOptions:
    """Read the options beside a source, if it has any."""
    path = root / "cervscan.toml"
    if not path.exists():
        return SourceOptions()
    with blaming(str(path)):
        stated = {key.lower(): value for key, value in tomllib.loads(read_text(path)).items()}
        if unknown := stated.keys() - {option.name for option in fields(SourceOptions)}:
            raise KeyError(min(unknown))
        if "mpp" in stated:
            stated["mpp"] = number(stated["mpp"])
        if isinstance(stated.get("exhaustive"), str):
            stated["exhaustive"] = spelling_key(stated["exhaustive"])
        if isinstance(stated.get("negative"), str):
            stated["negative"] = [stated["negative"]]
        options = SourceOptions(**stated)
        if not isinstance(options.exhaustive, list | None) and options.exhaustive not in _KINDS:
            raise ValueError('exhaustive must be "all", "abnormal", "none" or a list of classes')
        if not isinstance(options.diagnoses, dict | None):
            raise ValueError('diagnoses must be a table of lines such as "Pap IIID" = "LSIL"')
        try:
            options.is_negative(path), options.patient_of(path)
        except re.error as error:
            raise ValueError(f"patient is not a regular expression ({error})") from error
        return options
