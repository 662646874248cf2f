"""Model files in safetensors, which holds no code."""

from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cervscan.common.files import write_atomically
from cervscan.model.info import ModelInfo, not_a_model
from cervscan.model.network.detector import Detector

_REPLAY_PREFIX = "replay_memory."


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors and metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensors(), file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise not_a_model(path, str(error)) from error


def save_model(
    path: Path, network: Detector, info: ModelInfo, replay_chunks: Sequence[bytes] = ()
) -> None:
    """Write a model file."""
    chunks = {
        f"{_REPLAY_PREFIX}{index:03}": torch.frombuffer(bytearray(chunk), dtype=torch.uint8)
        for index, chunk in enumerate(replay_chunks)
    }
    write_tensors(path, network.state_dict() | chunks, info.to_metadata())


def load_replay_chunks(path: Path) -> list[bytes]:
    """Return the serialized chunks of a model file's replay memory. Formats 1 to 3 have none."""
    tensors = read_tensors(path)[0]
    names = sorted(name for name in tensors if name.startswith(_REPLAY_PREFIX))
    return [tensors[name].flatten().view(torch.uint8).numpy().tobytes() for name in names]


def load_model(path: Path) -> tuple[Detector, ModelInfo]:
    """Return a model file's network, on the CPU and ready for inference."""
    tensors, metadata = read_tensors(path)
    info = ModelInfo.from_metadata(metadata, path)
    tensors = {name: t for name, t in tensors.items() if not name.startswith(_REPLAY_PREFIX)}
    try:
        if sum(info.architecture.backbone_depths) > len(tensors):
            raise ValueError
        with torch.device("meta"):  # allocates nothing, whatever widths the file claims
            network = Detector(info.architecture, len(info.classes))
        network.load_state_dict(tensors, assign=True)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise not_a_model(path, "its weights do not fit its architecture") from error
    return network.float().eval(), info
