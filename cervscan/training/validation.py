"""Validating a model in training, and choosing its threshold."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cervscan.common import boxes as geometry
from cervscan.engines.torch_engine import torch_engine
from cervscan.evaluation.outcomes import observe, pool
from cervscan.evaluation.tasks import Tasks
from cervscan.model.architecture import WINDOW_PX
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import Detector
from cervscan.screening.candidates import FLOOR
from cervscan.training.data.views import OpenViews
from cervscan.training.distillation import Teacher
from cervscan.training.plan import Plan

TARGET_RECALL = 0.88  # at IoU 0.5; over 90% of the cells then have a detection on them


def validate(
    network: Detector | Teacher, plan: Plan, device: torch.device, is_last: bool = True
) -> tuple[ModelInfo, dict[str, float]]:
    """Scan the validation images. Returns the model's description, completed, and its figures.

    A diagnosed slide is scanned whole, which takes long, so only for the last validation.
    """
    images = [image for image in plan.val if image.is_scorable and (is_last or not image.diagnosis)]
    if not images:
        note = "nothing, as no exhaustively labelled slide could be held out"
        return replace(plan.info, validated_on=note), {}
    engine = torch_engine(network, plan.info, str(device))
    tasks = Tasks(pool([observe(image, engine) for image in images]), plan.info)
    figures = tasks.headline()
    if isinstance(network, Detector):
        figures |= _hyperedge_sizes(network, plan, device)
    abnormal, threshold = tasks.abnormal, plan.info.threshold
    if abnormal.truth_count:
        threshold = max(abnormal.threshold_near(threshold, TARGET_RECALL), FLOOR)
        figures |= {"threshold": threshold, "recall": 100 * abnormal.recall_at(threshold)}
    negative = [k for k, image in enumerate(images) if image.is_negative]
    if negative:
        found = tasks.outcomes.found
        listed = (np.isin(found.image, negative) & (found.abnormality >= threshold)).sum()
        mm2 = sum(tasks.outcomes.abnormal_mm2[k] for k in negative)
        figures["false_alarms_per_mm2"] = float(listed / mm2)
    note = f"{len(images)} held-out slides or images with {abnormal.truth_count} abnormal cells"
    cric = {image.path for each in plan.datasets if each.format == "CRIC" for image in each.images}
    if all(image.path in cric for image in images):
        note = (
            f"{len(plan.val)} microscope fields of conventional smears (CRIC) with "
            f"{abnormal.truth_count} abnormal cells, and on no whole slide"
        )
    if plan.val_seen_by_base:
        note += f"; a model that it learnt from was trained on {plan.val_seen_by_base} of them"
    figures = {name: round(value, 4) for name, value in figures.items() if np.isfinite(value)}
    return replace(plan.info, threshold=threshold, validated_on=note), figures


@torch.no_grad()
def _hyperedge_sizes(network: Detector, plan: Plan, device: torch.device) -> dict[str, float]:
    """Sizes near 1, or near all of a window's vertices, mean that the hypergraph does nothing."""
    if not plan.info.architecture.clffs_hc:
        return {}
    sizes: list[Tensor] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes.append(inputs[0].sum(2).flatten().cpu())

    views = OpenViews(plan.info.mpp)
    with network.get_submodule("neck.fusion.hyperconv.propagation").register_forward_pre_hook(
        record
    ):
        for image in [image for image in plan.val if image.classes][:8]:
            view = views.view(image)
            middle = geometry.centres(view.from_level0(image.boxes))[0]
            corner = np.minimum(middle - WINDOW_PX / 2, np.subtract(view.size, WINDOW_PX)).clip(0)
            window = views.read(image, int(corner[0]), int(corner[1]), WINDOW_PX, WINDOW_PX)
            network(torch.from_numpy(window[None]).to(device))
    views.close()
    if not sizes:
        return {}
    low, median, high = np.quantile(torch.cat(sizes).numpy(), [0.1, 0.5, 0.9]).tolist()
    return {"hyperedge_p10": low, "hyperedge_median": median, "hyperedge_p90": high}
