"""Choosing the fastest engine and device that work."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from cervscan.common.errors import ModelError, missing_extra
from cervscan.engines.cuda import cuda_device_count
from cervscan.engines.engine import Engine
from cervscan.model.files import bundled_model, export_path
from cervscan.model.info import ModelInfo

_LONGEST_HEADER_BYTES = 1 << 26


def load_engine(model: Path | None = None, engine: str = "auto", device: str = "auto") -> Engine:
    """Load a model file, or the bundled model. An explicit choice is honoured or is an error.

    `device` may also be `auto:N`, which is `auto` with GPU N in place of the first. On a CPU,
    `auto` runs PyTorch weights through their INT8 export, if that lies beside them.
    """
    kind, _, number = device.partition(":")
    if (
        engine not in ("auto", "onnx", "torch")
        or kind not in ("auto", "cpu", "cuda")
        or not (number or "0").isdecimal()
    ):
        raise ValueError(f"unknown engine {engine!r} or device {device!r}")
    libraries = ["onnx", "torch"] if engine == "auto" else [engine]
    if model is not None:
        needed = _library_for(model)
        if needed not in libraries:
            remedy = (
                "convert it with `cervscan export`"
                if needed == "torch"
                else "give the .safetensors file"
            )
            raise ModelError(
                f"{model}: the {engine} engine cannot run it. Use --engine {needed}, or {remedy}."
            )
        libraries = [needed]

    passed_over = []
    if kind != "cpu":
        gpu, count = f"cuda:{int(number or 0)}", cuda_device_count()
        if int(number or 0) >= count:
            passed_over.append(
                f"The NVIDIA driver offers {count} CUDA devices."
                if count
                else "No CUDA device was found."
            )
        else:
            for library in reversed(libraries):  # on CUDA, PyTorch has the tuned path
                try:
                    return _load(model, library, gpu, passed_over)
                except ModelError as error:
                    passed_over.append(str(error))
        if kind == "cuda":
            remedy = (
                ""
                if int(number or 0) < count
                else " Check the driver with nvidia-smi, or use --device cpu."
            )
            raise ModelError(
                f"--device {device} cannot be honoured. {' '.join(passed_over)}{remedy}"
            )
    if model and engine == "auto" and (exported := export_path(model, "int8")).is_file():
        with suppress(ModelError):
            if _is_export_of((fast := _load(exported, "onnx", "cpu", passed_over)).info, model):
                return fast
    return _load(model, libraries[0], "cpu", passed_over)


def _library_for(model: Path) -> str:
    """A safetensors file begins with a length of eight bytes and then a JSON object."""
    try:
        with model.open("rb") as file:
            return "torch" if file.read(9)[4:] == b"\0\0\0\0{" else "onnx"
    except OSError as error:
        raise ModelError(
            f"{model}: {error.strerror}. Give a .safetensors or .onnx model file."
        ) from error


def _is_export_of(exported: ModelInfo, weights: Path) -> bool:
    """Whether an ONNX model was made from these weights, and not from others of the same name."""
    with suppress(KeyError, ModelError, TypeError, ValueError), weights.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER_BYTES)
        info = ModelInfo.from_metadata(json.loads(file.read(length))["__metadata__"], weights)
        return replace(info, precision=exported.precision) == exported
    return False


def _load(model: Path | None, library: str, device: str, passed_over: list[str]) -> Engine:
    engine: Engine
    if library == "onnx":
        from cervscan.engines.onnx_engine import OnnxEngine

        path = model or bundled_model("int8" if device == "cpu" else "half")
        engine = OnnxEngine(path, device)
    else:
        if missing := next(
            (name for name in ("torch", "safetensors") if not find_spec(name)), None
        ):
            raise ModelError(str(missing_extra(ModuleNotFoundError(name=missing))))
        from cervscan.engines.torch_engine import torch_engine
        from cervscan.model.weights import load_model

        path = model or bundled_model("float")
        engine = torch_engine(*load_model(path), device)
    engine.sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    engine.passed_over = tuple(passed_over)
    return engine
