"""One step of training: its targets, its loss and its optimizer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    crop_of,
)

from cervscan.common.boxes import around
from cervscan.datasets.taxonomy import Taxonomy
from cervscan.model.anchors import anchor_grid, decode_boxes
from cervscan.model.architecture import Architecture
from cervscan.model.files import bundled_model
from cervscan.model.network.detector import Detector
from cervscan.model.weights import load_model
from cervscan.slides.synthetic import draw_smear
from cervscan.training.distillation import ensemble_mean
from cervscan.training.fine_tuning import build_class_mapping, inherit_weights
from cervscan.training.objective import SoftTargets, Targets, assign, detection_loss
from cervscan.training.optimizer import Muon, orthogonalise
from cervscan.training.parallel import ThreadedDataParallel


def test_the_loss_is_least_between_the_teachers_and_the_label():
    targets = Targets(*(torch.from_numpy(c[None]) for c in assign(crop_of([(39, 39, 89, 89)]))))
    teacher_rows = torch.full((2, *targets.cell.shape, 8), -20.0)
    teacher_rows[0, ..., 5], teacher_rows[1, ..., 6] = 20, 20
    best = torch.tensor([0.4, 0.4, 0.2 * 0.97]) + 0.2 * 0.01  # only the label is smoothed
    outputs = torch.cat([torch.zeros(5), best.log()]).repeat(*targets.cell.shape, 1)
    is_normal = torch.tensor([True, False, False])
    teachers = SoftTargets.from_outputs(ensemble_mean(teacher_rows))
    for soft, is_least in ((teachers, True), (None, False)):
        loss = detection_loss(outputs.requires_grad_(), targets, is_normal, soft).grade
        assert (torch.autograd.grad(loss, outputs)[0].abs().max() < 1e-6) == is_least


def test_a_step_never_reads_a_value_so_a_cuda_graph_can_hold_it():
    """Tensors on the meta device have no values, and any attempt to read one is an error."""
    columns = (torch.from_numpy(np.stack([c, c])).to("meta") for c in assign(crop_of([])))
    with torch.device("meta"):
        network, is_normal = Detector(Architecture(), 3), torch.empty(3, dtype=torch.bool)
        outputs = network(torch.empty(2, 128, 128, 3, dtype=torch.uint8))
        muon = Muon([p for p in network.parameters() if p.ndim > 1][:3], torch.empty(()))
    soft = SoftTargets.from_outputs(ensemble_mean([outputs.detach()]))
    sum(detection_loss(outputs, Targets(*columns), is_normal, soft.fall_back_on(soft))).backward()
    muon.step()
    assert len(muon.state) == 3 and all(p.grad is not None for p in network.parameters())


def test_replicas_on_threads_give_the_gradient_of_the_whole_batch():
    network = load_model(bundled_model())[0]
    windows = torch.from_numpy(draw_smear(384, 1)[0]).reshape(-1, 96, 96, 3)[:4]

    def score(replica, part):
        return replica(part).square().mean((0, 1))

    expected = score(network, windows)
    gradients = torch.autograd.grad(expected.sum(), list(network.parameters()))
    torch.testing.assert_close(ThreadedDataParallel(network, score, 2, 1)(windows), expected)
    found = [weight.grad for weight in network.parameters()]
    torch.testing.assert_close(found, list(gradients), rtol=1e-2, atol=1e-3)


def minimize_loss(start, classes, crop, is_trusted=False):
    """Return the optimal objectness and classes of a cell to which a model gives `start`."""
    mapping = build_class_mapping(load_model(bundled_model())[1], Taxonomy(classes, ("NILM",)))
    targets = Targets(*(torch.from_numpy(column[None]) for column in assign(crop)))
    before = torch.tensor([0, 0, 0, 0, 9, *np.log(start).tolist()]).repeat(*targets.cell.shape, 1)
    soft = SoftTargets.from_outputs(before, mapping, torch.full(targets.cell.shape, is_trusted))
    outputs = torch.zeros(*targets.cell.shape, 8, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        sum(detection_loss(outputs, targets, torch.tensor([True, False, False]), soft)).backward()
        optimizer.step()
    row = outputs[0, targets.cell.argmax()].detach()
    return row[4].sigmoid(), row[5:].softmax(0)


@pytest.mark.parametrize(
    ("third", "label"), [("HSIL", 2), ("Koilocyte", 2), ("HSIL", 0), ("HSIL", None)]
)
def test_label_or_negative_slide_overrides_confident_base_prediction(third, label):
    classes, sure_of_lsil = ("NILM", "LSIL", third), [1e-4, 1e-4, 1, 1e-4, 1e-4, 1e-4]
    crop = crop_of([], known=[False, True, True])
    if label is not None:
        crop = replace(crop_of([(39, 39, 89, 89)]), labels=np.array([label]))
    assert minimize_loss(sure_of_lsil, classes, crop)[1][label or 0] > 0.9


def test_excluded_grade_moves_to_allowed_grade_and_keeps_abnormality():
    classes, start = ("NILM", "LSIL", "HSIL"), [0.2, 1e-6, 0.1, 1e-6, 0.7, 1e-6]
    crop = crop_of([], known=[False, False, True])
    objectness, probabilities = minimize_loss(start, classes, crop, is_trusted=True)
    assert objectness > 0.95
    torch.testing.assert_close(probabilities, torch.tensor([0.2, 0.8, 0]), atol=0.02, rtol=0)


def test_new_classes_start_from_the_old_ones_that_they_are_made_of():
    base, info = load_model(bundled_model())
    new = inherit_weights(
        base, info, Taxonomy(("NILM", "High", "Other"), ("NILM",), {"High": ["HSIL", "SCC"]})
    )
    old = base.heads[0].predict.bias.detach()
    torch.testing.assert_close(
        new["heads.0.predict.bias"], torch.tensor([*old[:6], old[9:].mean(), old[6:].mean()])
    )


@pytest.mark.parametrize("side", [8, 25, 50, 120, 400])
def test_every_cell_has_an_anchor_that_decodes_to_it(side):
    for box in around(np.random.default_rng(0).uniform(0, 128, (20, 2)), side):
        targets = assign(crop_of([box]))
        sure = targets.cell > 0.999
        np.testing.assert_allclose(
            decode_boxes(targets.boxes[sure], anchor_grid(128)[sure]).mean(0), box, atol=1e-3
        )


def gradient(crop):
    outputs = torch.zeros(1, len(anchor_grid(128)), 8, requires_grad=True)
    targets = Targets(*(torch.from_numpy(column[None]) for column in assign(crop)))
    sum(detection_loss(outputs, targets, torch.tensor([True, False, False]))).backward()
    return outputs.grad[0]


def test_partial_labels_teach_only_what_they_say():
    assert (gradient(crop_of([]))[:, 4] > 0).all()
    negative = gradient(crop_of([], known=[False, True, True]))
    assert (negative[:, 4] > 0).all() and (negative[:, 5] < 0).all() and (negative[:, 6:] > 0).all()
    assert not gradient(crop_of([], known=[False, False, True]))[:, 4].any()
    alone = crop_of([(0, 0, 50, 50)], known=False)
    taught = anchor_grid(128)[gradient(alone).any(1)]
    assert len(taught) and np.abs(taught[:, :2] - 25).max() < 20
    assert not gradient(replace(alone, ignored=~alone.ignored)).any()


@pytest.mark.parametrize("shape", [(16, 144), (96, 32)])
def test_orthogonalising_approximates_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - u @ v, 2) < 0.35
