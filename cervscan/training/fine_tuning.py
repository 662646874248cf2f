"""Fine-tuning: carrying a starting model's weights and predictions over to the new classes."""

import torch
from torch import Tensor

from cervscan.datasets.taxonomy import Taxonomy
from cervscan.model.anchors import CLASSES_START
from cervscan.model.bethesda import class_key
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import Detector


def _relate_classes(base_info: ModelInfo, taxonomy: Taxonomy) -> tuple[Tensor, Tensor]:
    """Return two (new, old) masks: a class's members, and the classes of the same normality."""
    members = [
        [class_key(old) in taxonomy.members(name) for old in base_info.classes]
        for name in taxonomy.classes
    ]
    same_side = taxonomy.is_normal[:, None] == base_info.is_normal
    return torch.tensor(members), torch.from_numpy(same_side)


def _average_relatives(members: Tensor, same_side: Tensor) -> Tensor:
    """Return rows that sum to 1 over each row's members, or else over its side."""
    weights = torch.where(members.any(1, keepdim=True), members, same_side).float()
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


def inherit_weights(base: Detector, base_info: ModelInfo, taxonomy: Taxonomy) -> dict[str, Tensor]:
    """Return `base`'s weights, with each new class's output the mean of its old relatives'."""
    mixing = _average_relatives(*_relate_classes(base_info, taxonomy))
    rows = torch.block_diag(torch.eye(CLASSES_START), mixing)  # type: ignore[no-untyped-call]
    return {
        name: torch.tensordot(rows, tensor, 1) if ".predict." in name else tensor
        for name, tensor in base.state_dict().items()
    }


def build_class_mapping(base_info: ModelInfo, taxonomy: Taxonomy) -> Tensor:
    """Return the (old, new) matrix that distributes each old class's probability."""
    members, same_side = _relate_classes(base_info, taxonomy)
    return _average_relatives(members.T, same_side.T)
