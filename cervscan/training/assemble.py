"""Assembling the detector's trainer: its starting weights, its loss and its teachers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cervscan.datasets.taxonomy import Taxonomy
from cervscan.model.network.detector import Detector
from cervscan.model.network.fuse import fused
from cervscan.training.distillation import Teacher, ensemble_mean
from cervscan.training.fine_tuning import build_class_mapping, inherit_weights
from cervscan.training.loop import WARMUP_STEPS, Trainer, mixed_precision
from cervscan.training.objective import Losses, SoftTargets, Targets, detection_loss
from cervscan.training.optimizer import make_optimizers
from cervscan.training.parallel import Process
from cervscan.training.plan import Plan
from cervscan.training.replay import TRANSPARENT, flag_replayed_anchors
from cervscan.training.replay_memory import dequantize_latent, quantize_latent

_FEATURE_DISTILLATION_WEIGHT = 12


class _StudentOutputs(NamedTuple):
    rows: Tensor
    teacher_features: Tensor | None  # as the student predicts them
    latent: Tensor | None  # with the replayed patches


class _Student(nn.Module):
    """A detector that can start from replayed activations, and predict a teacher's features."""

    def __init__(
        self,
        detector: Detector,
        projection: nn.Module | None,
        encode: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.detector, self.guess, self._encode = detector, projection, encode

    def forward(self, windows: Tensor, overlay: Tensor | None = None) -> _StudentOutputs:
        latent = None if overlay is None else self._encode(windows, overlay)
        levels = self.detector.levels(windows) if latent is None else self.detector.decode(latent)
        features = self.guess(levels[1]) if self.guess else None
        return _StudentOutputs(self.detector.heads(levels), features, latent)


def build_student_trainer(
    plan: Plan, process: Process, total_steps: int, teacher: Teacher | None
) -> tuple[Trainer, Detector]:
    """Return a trainer of the planned detector, and the EMA that it keeps."""
    device, base, taxonomy = process.device, plan.base, Taxonomy.of_model(plan.info)
    torch.manual_seed(plan.settings.seed)
    network = Detector(plan.info.architecture, len(plan.info.classes))
    is_normal = torch.from_numpy(plan.info.is_normal).to(device)

    def freeze_copy(detector: Detector) -> Detector:
        return fused(detector).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    if base:
        network.load_state_dict(inherit_weights(*base, taxonomy))
        start, mapping = freeze_copy(base[0]), build_class_mapping(base[1], taxonomy).to(device)
        # Replayed or few batches would give worse batch statistics than the starting model has.
        if plan.replay or total_steps < 10 * WARMUP_STEPS:
            for module in network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
    if plan.replay:
        network.freeze_encoder()
        scales = torch.from_numpy(plan.replay.scales).to(device)
    ensemble = [freeze_copy(detector) for detector, _ in plan.teachers]

    @torch.no_grad()
    def encode(windows: Tensor, overlay: Tensor) -> Tensor:
        # The crop is quantized too, so that quantization noise does not identify a replayed cell.
        codes = quantize_latent(start.encode(windows), scales)
        return dequantize_latent(torch.where(overlay == TRANSPARENT, codes, overlay), scales)

    def compute_loss(
        outputs: Tensor | _StudentOutputs, inputs: tuple[Tensor, ...], targets: Targets[Tensor]
    ) -> Losses:
        rows, features, latent = (outputs, None, None) if isinstance(outputs, Tensor) else outputs
        windows, soft_targets = inputs[0], None
        taught = teacher.teach(windows) if teacher else None
        with torch.no_grad(), mixed_precision(device):
            teacher_rows = [detector(windows) for detector in ensemble]
            teacher_rows += [taught.outputs] if taught else []
            if latent is not None:
                base_rows = start.heads(start.decode(latent))
            elif base and not teacher_rows:
                base_rows = start(windows)
        if teacher_rows:
            soft_targets = SoftTargets.from_outputs(ensemble_mean(teacher_rows))
        if latent is not None:
            replayed = SoftTargets.from_outputs(
                base_rows, mapping, flag_replayed_anchors(inputs[1])
            )
            soft_targets = replayed.fall_back_on(soft_targets) if soft_targets else replayed
        elif base and not soft_targets:
            is_trusted = torch.zeros_like(targets.ignored)
            soft_targets = SoftTargets.from_outputs(base_rows, mapping, is_trusted)
        losses = detection_loss(rows, targets, is_normal, soft_targets)
        if taught is None or features is None:
            return losses
        errors = (features - taught.features).square().mean(1, keepdim=True) * taught.weights
        if latent is not None:
            errors = errors * (inputs[1][:, :1] == TRANSPARENT)
        return losses._replace(grade=losses.grade + _FEATURE_DISTILLATION_WEIGHT * errors.sum())

    learner: nn.Module = network
    if teacher or plan.replay:
        width = plan.info.architecture.neck_widths[1]
        learner = _Student(network, teacher and nn.Conv2d(width, teacher.width, 1), encode)
    learner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizers = make_optimizers(learner, plan.settings.learning_rate)
    trainer = Trainer(
        learner, optimizers, compute_loss, process, total_steps, plan.settings.batch_size
    )
    return trainer, next(m for m in trainer.ema.modules() if isinstance(m, Detector))
