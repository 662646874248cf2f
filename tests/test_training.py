"""Whole runs of `cervscan train`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    COMMAND,
    QUICK,
    annotated,
    learnt,
    misses_px,
    rows,
    run,
    tiny_teacher,
    wait_for,
)

import cervscan
from cervscan.model.files import bundled_model
from cervscan.model.weights import load_model, read_tensors, save_model
from cervscan.training.folder import run_folder
from cervscan.training.plan import make_plan
from cervscan.training.replay_scoring import calibrate_threshold
from cervscan.training.settings import TrainingSettings


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    return annotated(tmp_path_factory.mktemp("training") / "slides", "NILM", "HSIL")


@pytest.fixture(scope="module")
def trained(slides):
    run("train", slides, "-o", slides.parent / "run", "--epochs=4", *QUICK)
    return slides.parent / "run"


def test_a_run_leaves_a_model_and_its_record(trained, slide):
    names = {
        "model.safetensors",
        "checkpoint.safetensors",
        "metrics.csv",
        "curves.png",
        "labels.jpg",
        "split.json",
    }
    assert names <= {path.name for path in trained.iterdir()}
    assert [
        len(json.loads((trained / "split.json").read_text())[side]) for side in ("train", "val")
    ] == [2, 1]
    last = rows(trained / "metrics.csv")[-1]
    assert last["epoch"] == "4"
    assert np.float32(1e-38) / 100 > 0  # training has left this thread's arithmetic as it was
    assert cervscan.detect(slide, model=trained / "model.safetensors").threshold == float(
        last["threshold"]
    )


def test_a_handful_of_validation_cells_does_not_move_the_threshold(trained, slides):
    plan = make_plan(TrainingSettings((slides,), trained, base=bundled_model()))
    network, info = load_model(trained / "model.safetensors")
    assert info.threshold == calibrate_threshold(plan.replay, plan.base, network, info)


def test_training_overwrites_nothing(trained, slides, tmp_path):
    for name in ("metrics.csv", "labels.jpg", "split.json"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text("mine")
        assert "would replace it" in run("train", slides, "-o", tmp_path / name, expect=1)
        assert (tmp_path / name / name).read_text() == "mine"
    with run_folder(TrainingSettings((slides,), tmp_path / "busy")):
        assert "another run" in run("train", slides, "-o", tmp_path / "busy", expect=1)
    before = {path: path.read_bytes() for path in trained.iterdir()}
    other = ["--from", trained / "model.safetensors", "--seed=5"]
    run("train", slides, "-o", trained, "--resume", "--dry-run", *other)
    assert {path: path.read_bytes() for path in trained.iterdir()} == before


def test_an_earlier_run_is_never_overwritten_or_mixed(trained, slides):
    assert "--resume" in run("train", slides, "-o", trained, expect=1)
    assert "other data or settings" in run(
        "train", slides, "-o", trained, "--resume", *QUICK, expect=1
    )


def test_resuming_after_a_kill_gives_the_same_model(trained, slides, tmp_path):
    arguments = ["train", slides, "-o", tmp_path, "--epochs=4", *QUICK]
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        wait_for((tmp_path / "checkpoint.safetensors").exists)
        process.kill()
    assert not (tmp_path / "model.safetensors").exists()
    run(*arguments, "--resume")
    torch.testing.assert_close(learnt(tmp_path), learnt(trained))


def test_a_resumed_run_keeps_its_starting_model_through_an_upgrade(trained, slides):
    settings = TrainingSettings((slides,), trained, base=bundled_model(), resume=True)
    kept = make_plan(settings).settings.base
    assert kept.parent == trained and kept.read_bytes() == bundled_model().read_bytes()


def test_two_processes_learn_what_one_does(trained, slides, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [
            *torchrun,
            "-m",
            "cervscan",
            "train",
            slides,
            "-o",
            tmp_path,
            "--epochs=4",
            "--device=cpu",
            *QUICK,
        ],
        check=True,
    )
    assert torch.cosine_similarity(learnt(trained), learnt(tmp_path), 0) > 0.9


def test_a_teacher_passes_on_its_grades(slides, slide, tmp_path):
    """The labels say HSIL, and the teacher, whose say is four fifths, has been made to say SCC."""
    network, info = load_model(bundled_model())
    for head in network.heads:
        head.predict.bias.data[-1] += 12
    save_model(tmp_path / "teacher.safetensors", network, info)
    options = ["--from=scratch", f"--classes={','.join(info.classes)}", "--epochs=12", *QUICK]
    run("train", slides, "-o", tmp_path, "--teacher", tmp_path / "teacher.safetensors", *options)
    cells = cervscan.detect(slide, model=tmp_path / "model.safetensors", threshold=0).detections
    assert set(cells.classes[:8]) == {"SCC"}


def test_dinov2_stays_out_of_the_model(slides, tmp_path):
    teacher, output = tiny_teacher(tmp_path), tmp_path / "run"
    run("train", slides, "-o", output, "--epochs=1", "--dinov2", teacher, *QUICK)
    assert load_model(output / "model.safetensors")[1].provenance.dinov2
    added = (
        read_tensors(output / "model.safetensors")[0].keys()
        ^ read_tensors(bundled_model())[0].keys()
    )
    assert added == {"replay_memory.001"}
    for weights in (b"cut", bundled_model().read_bytes(), None):
        (path := teacher / "model.safetensors").unlink()
        if weights:
            path.write_bytes(weights)
        assert "not a DINOv2" in run(
            "train", slides, "-o", tmp_path / "no", "--dinov2", teacher, expect=1
        )


def test_a_teacher_must_have_the_students_classes_and_passes_on_what_it_saw(
    trained, slides, tmp_path
):
    teacher = trained / "model.safetensors"
    options = ["--teacher", teacher, "--classes=NILM,HSIL"]
    assert "cannot teach NILM, HSIL" in run("train", slides, "-o", tmp_path, *options, expect=1)
    split = json.loads((trained / "split.json").read_text())
    swapped = [split["val"][0]["path"], "--val", split["train"][0]["path"], "--dry-run"]
    warning = "was trained on 1 validation"
    assert warning in run("train", *swapped, "-o", tmp_path, "--teacher", teacher)
    assert warning not in run("train", *swapped, "-o", tmp_path)


def test_a_loss_that_is_no_number_stops_the_run(slides, tmp_path):
    options = ["--from=scratch", "--learning-rate=1e30", *QUICK]
    assert "no longer a number" in run("train", slides, "-o", tmp_path, *options, expect=1)
    assert not (tmp_path / "model.safetensors").exists()


def test_learning_from_scratch(slides, smear, slide, tmp_path):
    run("train", slides, "-o", tmp_path, "--without=mlf-snet", "--epochs=24", *QUICK)
    cells = cervscan.detect(slide, model=tmp_path / "model.safetensors", all_cells=True).detections
    surest = cells[np.argsort(-cells.scores.sum(1))[: len(smear[1])]]
    assert (misses_px(smear[1], surest.boxes_level0) < 10).mean() > 0.8


def test_a_new_class_with_only_abnormal_labels_keeps_the_cell_count(smear, slide, tmp_path):
    source = annotated(tmp_path / "slides", None, "Koilocyte", side=640)
    run("train", source, "-o", tmp_path / "run", "--epochs=8", *QUICK)
    result = cervscan.detect(slide, model=tmp_path / "run/model.safetensors")
    assert result.model.classes == ("NILM", "Koilocyte")
    assert result.quality.cell_count == pytest.approx(len(smear[1]), rel=0.05)
    assert misses_px(smear[1][smear[2]], result.candidates.boxes_level0[:8]).max() < 6
    assert "fine-tune" in run(
        "train",
        source,
        "-o",
        tmp_path / "no",
        "--from=scratch",
        "--classes=NILM,Koilocyte",
        expect=1,
    )


def test_fine_tuning_on_normal_slides_keeps_abnormal_cells_listed(smear, slide, tmp_path):
    source = annotated(tmp_path / "slides", "NILM", None, abnormal_cells=0)
    run("train", source, "-o", tmp_path / "run", *QUICK)
    result = cervscan.detect(slide, model=tmp_path / "run/model.safetensors")
    assert len(result.detections) >= smear[2].sum()
    assert misses_px(smear[1][smear[2]], result.detections.boxes_level0).max() < 6


def test_fine_tuning_learns_a_corrected_grade(smear, slide, tmp_path):
    def grades(model):
        return list(cervscan.detect(slide, model=model).detections.classes[: smear[2].sum()])

    source = annotated(tmp_path / "slides", "NILM", "SCC")
    run("train", source, "-o", tmp_path / "run", "--epochs=20", *QUICK)
    assert "SCC" not in grades(None)
    assert set(grades(tmp_path / "run/model.safetensors")) == {"SCC"}
