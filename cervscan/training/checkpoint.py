"""Saving and restoring a run in progress, without pickle."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cervscan.common.errors import ModelError, TrainingError
from cervscan.model.files import bundled_model
from cervscan.model.weights import read_tensors, write_tensors
from cervscan.training.settings import TrainingSettings

CHECKPOINT_FILE = "checkpoint.safetensors"
START_FILE = "start.safetensors"
FORMAT_VERSION = 2
_KEY = "cervscan_checkpoint"


@dataclass
class RunState:
    """All that changes as a run goes on. Random draws depend on the step alone."""

    identities: tuple[str, ...]  # the run's own, and any that an earlier release gave it
    vertex_stride: int
    networks: nn.ModuleDict
    optimizers: list[torch.optim.Optimizer]
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Write a checkpoint atomically."""
        tensors = {
            f"networks/{name}": tensor for name, tensor in self.networks.state_dict().items()
        }
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": tensor for name, tensor in state.items()}
        names = ("vertex_stride", "step", "history")
        stored = {"format_version": FORMAT_VERSION, "identity": self.identities[0]}
        stored |= {name: getattr(self, name) for name in names}
        write_tensors(path, tensors, {_KEY: json.dumps(stored)})

    def restore(self, path: Path) -> None:
        """Continue from a checkpoint of this same run."""
        tensors, stored = _read(path)
        self.step, self.history = stored["step"], stored["history"]
        parts = [(name.split("/"), tensor) for name, tensor in tensors.items()]
        self.networks.load_state_dict({key[1]: t for key, t in parts if key[0] == "networks"})
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key, tensor in parts:
                if key[0] == str(number):
                    # A fused optimizer needs its state laid out in memory as the parameter is.
                    parameter = optimizer.param_groups[0]["params"][int(key[1])]
                    like = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor
                    saved["state"].setdefault(int(key[1]), {})[key[2]] = like
            optimizer.load_state_dict(saved)


def require_same_run(path: Path, identities: tuple[str, ...]) -> None:
    """Refuse to resume the checkpoint of another run."""
    if _read(path)[1]["identity"] not in identities:
        raise TrainingError(
            f"{path}: it belongs to a run with other data or settings. "
            "Repeat that run's command with --resume, or train into a new folder."
        )


def as_begun(settings: TrainingSettings) -> TrainingSettings:
    """Give a resumed run the defaults that it began with, whatever has been upgraded since."""
    checkpoint, start = settings.output / CHECKPOINT_FILE, settings.output / START_FILE
    if not (settings.resume and checkpoint.exists()):
        return settings
    if settings.base == bundled_model() and start.exists():
        settings = replace(settings, base=start)
    stride = _read(checkpoint)[1].get("vertex_stride", 16)  # format 1 knew no other
    return replace(settings, architecture=replace(settings.architecture, vertex_stride=stride))


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors, metadata = read_tensors(path)
        stored = json.loads(metadata[_KEY])
    except (KeyError, ModelError, ValueError) as error:
        raise TrainingError(
            f"{path}: not a whole checkpoint. Start again in a new folder."
        ) from error
    if stored["format_version"] > FORMAT_VERSION:
        raise TrainingError(f"{path}: written by a newer release. Upgrade cervscan.")
    return tensors, stored
