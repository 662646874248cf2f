"""One model's files: its PyTorch weights, and the ONNX exports that lie beside them."""

import hashlib
from importlib.resources import files
from pathlib import Path


def bundled_model(precision: str = "float") -> Path:
    """Return the PyTorch weights (`float`), or ONNX for CUDA (`half`) or CPUs (`int8`)."""
    weights = Path(str(files("cervscan.models") / "cervscan.safetensors"))
    return weights if precision == "float" else export_path(weights, precision)


def export_path(weights: Path, precision: str) -> Path:
    """Return where the export of some weights lies, if there is one."""
    return weights.with_name(f"{weights.stem}-{precision}.onnx")


def model_digests(model: Path | None) -> list[str]:
    """Return the SHA-256 of a model file, or the bundled one, and of each export beside it."""
    weights = model or bundled_model()
    exports = (export_path(weights, precision) for precision in ("int8", "half"))
    paths = [weights, *filter(Path.is_file, exports)]
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
