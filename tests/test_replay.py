"""The replay memory: its format, pasting it into crops, and what it measures."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import QUICK, annotated, crop_of, run
from hypothesis import given
from hypothesis import strategies as st

import cervscan
from cervscan.evaluation.comparison import compare
from cervscan.model.anchors import CLASSES_START, anchor_grid, decode_boxes
from cervscan.model.architecture import SIZES
from cervscan.model.files import bundled_model
from cervscan.model.network.detector import Detector
from cervscan.model.weights import load_model, load_replay_chunks, save_model
from cervscan.training.forgetting import measure_forgetting
from cervscan.training.objective import Targets, assign
from cervscan.training.replay import TRANSPARENT, Replay, flag_replayed_anchors
from cervscan.training.replay_memory import (
    Part,
    dequantize_latent,
    parse_chunks,
    quantize_latent,
)
from cervscan.training.replay_scoring import calibrate_threshold


@pytest.fixture(scope="module")
def bundled():
    return load_model(bundled_model())


@pytest.fixture(scope="module")
def chunks(bundled):
    return parse_chunks(load_replay_chunks(bundled_model()), bundled[0], bundled_model())


@pytest.fixture(scope="module")
def replay(bundled, chunks):
    return Replay(chunks, bundled[1])


def shift_class_logits(network, shifts):
    shifted = copy.deepcopy(network)
    for head in shifted.heads:
        head.predict.bias.data[CLASSES_START:] += torch.tensor(shifts)
    return shifted


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_decode_of_encode_equals_forward(size):
    torch.manual_seed(0)
    network, windows = Detector(SIZES[size], 3), torch.randint(256, (2, 128, 128, 3))
    torch.testing.assert_close(network.decode(network.encode(windows)), network.levels(windows))


@given(st.floats(0, 1), st.floats(0.01, 100))
def test_quantization_error_is_at_most_a_twentieth_of_the_scale(fraction, scale):
    latent, scales = torch.full((1, 1, 1, 1), fraction * scale), torch.tensor([scale])
    restored = dequantize_latent(quantize_latent(latent, scales), scales)
    assert abs(restored - latent) <= 0.05 * scale


def test_chunk_survives_serialization(bundled, chunks):
    (restored,) = parse_chunks([chunks[0].serialize()], bundled[0], bundled_model())
    np.testing.assert_equal(vars(restored), vars(chunks[0]))


def test_damaged_memory_is_refused_with_the_file_name(bundled, tmp_path):
    path, slides = tmp_path / "m.safetensors", annotated(tmp_path / "slides", "NILM", "HSIL")
    save_model(path, *bundled, [load_replay_chunks(bundled_model())[0][:1000]])
    with pytest.raises(cervscan.ModelError, match=r"m\.safetensors: .*replay memory is damaged"):
        cervscan.train(slides, tmp_path / "run", start=path)


@given(st.integers(0, 1000), st.sampled_from([128, 192, 256]))
def test_pasted_targets_describe_the_pasted_codes(replay, seed, side_px):
    host = replace(crop_of([], side_px), known=np.ones((side_px // 8, side_px // 8, 6), bool))
    targets = Targets(*(torch.from_numpy(column[None]) for column in assign(host)))
    patch = next(p for p in replay.patches[Part.REPLAY] if len(p.crop.boxes) == 1)
    single = copy.copy(replay)
    single.patches = {Part.REPLAY: [patch]}
    overlay, pasted = single.paste_patches(targets, side_px, [(seed,)])
    is_replayed, anchors = flag_replayed_anchors(overlay)[0].numpy(), anchor_grid(side_px)
    is_positive = pasted.cell[0].numpy() > 0
    assert is_replayed.sum() == (overlay[0, 0] != TRANSPARENT).sum() * 189 // 36
    assert is_positive.any() == is_replayed.any() and is_replayed[is_positive].all()
    for box in decode_boxes(pasted.boxes[0].numpy()[is_positive], anchors[is_positive]):
        x, y = ((box - patch.crop.boxes[0])[:2] / 16).round().astype(int)
        np.testing.assert_array_equal(overlay[0, :, y : y + 6, x : x + 6], patch.codes)


def test_replay_merges_classes_and_drops_patches_of_absent_ones(bundled, chunks, replay):
    provenance = replace(bundled[1].provenance, merged={"High": ("HSIL", "SCC")})
    info = replace(bundled[1], classes=("NILM", "High", "Koilocyte"), provenance=provenance)
    expected = [p for p in replay.patches[Part.TEST] if set(p.crop.labels) <= {0, 4, 5}]
    patches = Replay(chunks, info).patches[Part.TEST]
    assert [p.center_label for p in patches] == [min(p.center_label, 1) for p in expected]
    assert not any(p.crop.known[..., 2].any() for p in patches)


def test_calibrate_threshold_follows_a_shift_of_the_scores(bundled, replay):
    network, info = bundled
    lowered = shift_class_logits(network, [0.7, 0, 0, 0, 0, 0])
    assert calibrate_threshold(replay, bundled, network, info) == info.threshold
    assert 0.45 < calibrate_threshold(replay, bundled, lowered, info) / info.threshold < 0.9


@pytest.mark.parametrize(
    ("shifts", "metric"),
    [([0, 0, 0, -5, -5, -5], "replay_high_grades"), ([0, -9, -9, -9, -9, -9], "replay_recall")],
)
def test_forgetting_makes_the_verdict_worse(bundled, replay, shifts, metric):
    trained = shift_class_logits(bundled[0], shifts), bundled[1]
    old, new = measure_forgetting(replay, bundled, trained)
    comparison = compare([old], [new])
    assert comparison["figures"][metric]["difference"]["value"] < -40
    assert comparison["verdict"] == "worse"


def test_adaptation_keeps_the_encoder_and_extends_the_memory(bundled, tmp_path):
    slides = annotated(tmp_path / "slides", "NILM", "HSIL")
    run("train", slides, "-o", tmp_path, "--epochs=2", *QUICK)
    adapted, windows = (
        load_model(tmp_path / "model.safetensors")[0],
        torch.randint(256, (1, 96, 96, 3)),
    )
    assert torch.equal(adapted.encode(windows), bundled[0].encode(windows))
    assert not torch.equal(adapted(windows), bundled[0](windows))
    assert load_replay_chunks(tmp_path / "model.safetensors")[:-1] == load_replay_chunks(
        bundled_model()
    )
