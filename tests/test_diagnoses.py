"""Training from slides that have a diagnosis each, and no labelled cell."""

import signal
import subprocess

import cv2
import numpy as np
import psutil
import pytest
from helpers import (
    COMMAND,
    QUICK,
    annotated,
    feature,
    misses_px,
    run,
    tiny_teacher,
    wait_for,
    write_features,
)

import cervscan
from cervscan.common.boxes import around
from cervscan.model.files import bundled_model
from cervscan.slides.synthetic import draw_smear, write_slide
from cervscan.training import mining
from cervscan.training.plan import make_plan
from cervscan.training.settings import TrainingSettings


def with_mimics(seed, abnormal=0, side=768):
    """A synthetic smear with a lab's own kind of benign cell: abnormal-looking, but green."""
    pixels, nuclei, flags = draw_smear(side, abnormal + 4, seed)
    mimics, true = nuclei[flags][:4], nuclei[flags][4:]
    tint = np.ones(pixels.shape)
    for x, y in mimics.astype(int).tolist():
        cv2.circle(tint, (x, y), 20, (0.5, 1.8, 0.6), -1)
    return (pixels * tint).clip(0, 255).astype(np.uint8), mimics, true


def write_lab(folder, diagnoses):
    folder.mkdir()
    for seed, label in enumerate(diagnoses):
        write_slide(folder / f"{seed}.tiff", with_mimics(seed, 12 * (label != "NILM"))[0])
    table = "\n".join(["slide,label", *(f"{k},{label}" for k, label in enumerate(diagnoses))])
    (folder / "diagnoses.csv").write_text(table)
    return TrainingSettings(
        (folder,),
        folder.parent / "run",
        slide_labels=folder / "diagnoses.csv",
        base=bundled_model(),
    )


def scores_at(model, path, points):
    cells = cervscan.detect(path, model=model, all_cells=True).detections
    found = cells.locate(around(points, 50))
    return np.where(found >= 0, cells.abnormality[found], 0)


def test_diagnoses_alone_teach_a_labs_false_alarms_away(tmp_path):
    lab = write_lab(tmp_path / "lab", ["NILM", "NILM", "HSIL"])
    pixels, mimics, true = with_mimics(9, 4)
    write_slide(new := tmp_path / "new.tiff", pixels)
    options = ["--slide-labels", lab.slide_labels, "--epochs=6", *QUICK]
    assert "model-labelled.jpg" in run("train", *lab.data, "-o", lab.output, *options)
    model = lab.output / "model.safetensors"
    before, after = (scores_at(each, new, mimics) for each in (None, model))
    true_before, true_after = (scores_at(each, new, true) for each in (None, model))
    assert before.min() > true_before.min()
    assert after.mean() < before.mean() / 2 and after.max() < true_after.min()
    assert true_after.mean() > true_before.mean() / 2


def test_train_refuses_abnormal_slides_without_negative_ones(tmp_path):
    lab = write_lab(tmp_path / "lab", ["HSIL", "LSIL"])
    options = ["-o", lab.output, "--slide-labels", lab.slide_labels, *QUICK]
    assert "Add negative slides" in " ".join(run("train", *lab.data, *options, expect=1).split())
    assert not (lab.output / "model.safetensors").exists()


def test_train_names_and_excludes_an_abnormal_slide_signed_negative(tmp_path):
    (directory := tmp_path / "lab").mkdir()
    for seed in range(5):
        write_slide(directory / f"{seed}.tiff", draw_smear(896, 30 * (seed == 2), seed)[0])
    (table := directory / "d.csv").write_text("slide,label\n0,0\n1,0\n2,0\n3,0\n4,0")
    options = {"slide_labels": table, "epochs": 1, "crop_px": 128, "val": directory / "4.tiff"}
    with pytest.warns(UserWarning, match=r"than the others \(check their diagnoses\): 2.tiff.$"):
        trained = cervscan.train(
            [directory / f"{k}.tiff" for k in range(4)], tmp_path / "run", **options
        )
    assert len(cervscan.detect(directory / "2.tiff", model=trained.model).detections) >= 28


def test_dinov2_mines_diagnosed_slides_for_a_new_network(tmp_path):
    lab, cells = (
        write_lab(tmp_path / "lab", ["NILM", "HSIL"]),
        annotated(tmp_path / "a", "NILM", "HSIL"),
    )
    for path in list(cells.iterdir()):  # the table of diagnoses must not match these
        path.rename(path.with_stem(f"labelled-{path.stem}"))
    options = ["--slide-labels", lab.slide_labels, "--size=tiny", "--epochs=1", "--crop=128"]
    run("train", cells, *lab.data, "-o", lab.output, "--dinov2", tiny_teacher(tmp_path), *options)
    rounds = {path.parent.name for path in lab.output.glob("mined/*/*/*.npz")}
    assert rounds == {"0", "1", "2", "3"} and not list(lab.output.glob("mined/*/teacher/0"))


def test_a_rejected_false_alarm_scores_lower_afterwards(tmp_path):
    (tmp_path / "lab").mkdir()
    pixels, mimics, _ = with_mimics(0)
    write_slide(slide := tmp_path / "lab/a.tiff", pixels)
    write_features(
        slide.with_suffix(".geojson"), [feature("Not a cell", b) for b in around(mimics, 50)]
    )
    run("train", slide.parent, "-o", tmp_path / "run", *QUICK)
    before, after = (
        scores_at(m, slide, mimics) for m in (None, tmp_path / "run/model.safetensors")
    )
    assert (after < before / 2).all()


def test_the_only_negative_slide_is_not_held_out(tmp_path):
    plan = make_plan(write_lab(tmp_path / "lab", ["HSIL", "NILM", "LSIL", "Unsatisfactory"]))
    assert [image.diagnosis for image in plan.train] == ["HSIL", "NILM", "LSIL"] and not plan.val


def test_a_negative_slide_may_have_normal_labels_but_no_abnormal_one(tmp_path):
    lab = write_lab(tmp_path / "lab", ["NILM", "HSIL"])
    write_features(tmp_path / "lab/0.geojson", [feature("NILM", (100, 100, 150, 150))])
    assert make_plan(lab).train[0].classes == ("NILM",)
    write_features(tmp_path / "lab/0.geojson", [feature("LSIL", (100, 100, 150, 150))])
    with pytest.raises(cervscan.LabelError, match="its diagnosis is negative"):
        make_plan(lab)


@pytest.mark.parametrize(("negative_px", "is_credible"), [(1536, False), (9216, True)])
def test_mining_picks_a_few_cells_only_beside_enough_negative_area(
    tmp_path, screener, monkeypatch, negative_px, is_credible
):
    (folder := tmp_path / "lab").mkdir()
    pixels, nuclei, abnormal = draw_smear(5120, 5)
    write_slide(folder / "a.tiff", pixels)
    write_slide(folder / "n.tiff", draw_smear(negative_px, 0, 1)[0])
    (table := folder / "d.csv").write_text("slide,label\na,LSIL\nn,negative")
    plan = make_plan(
        TrainingSettings((folder,), tmp_path, slide_labels=table, base=bundled_model())
    )
    sure = nuclei[abnormal][scores_at(None, folder / "a.tiff", nuclei[abnormal]) >= 0.7]
    assert len(sure) >= 4
    monkeypatch.setattr(mining, "_RESCANNED_WINDOWS", (6, 12))
    engine, windows = cervscan.Screener(device="cpu").engine, []
    predict = engine.predict
    engine.predict = lambda batch: (windows.append(len(batch)), predict(batch))[1]
    miner, counts = mining.Miner(plan.train, plan.info, tmp_path / "mined"), []
    for round_ in (0, 1, 1):
        miner.scan(round_, lambda: engine, lambda done, total: None)
        counts.append(len(windows) - sum(counts))
        (picked,) = miner.mined(round_).model_labelled
        assert len(picked.classes) == len(sure) * is_credible
        assert set(picked.classes) <= {"ASC-US", "LSIL"}
        assert not is_credible or misses_px(sure, picked.boxes).max() < 5
    assert counts[0] > 3 * counts[1] > 0 == counts[2]


def test_cells_no_commoner_than_on_negative_slides_are_not_picked(tmp_path, screener):
    (folder := tmp_path / "lab").mkdir()
    for seed, name in enumerate("an"):
        write_slide(folder / f"{name}.tiff", draw_smear(1024, 12, 0)[0][:: 1 - 2 * seed])
    (table := folder / "d.csv").write_text("slide,label\na,HSIL\nn,NILM")
    plan = make_plan(
        TrainingSettings((folder,), tmp_path, slide_labels=table, base=bundled_model())
    )
    miner = mining.Miner(plan.train, plan.info, tmp_path / "mined")
    miner.scan(0, lambda: screener.engine, lambda done, total: None)
    mined = miner.mined(0)
    (alarms,) = mined.false_alarms.values()
    assert (alarms.abnormality > 0.5).sum() == 12 and len(mined.model_labelled[0].classes) <= 3


def test_loader_processes_end_with_a_terminated_run(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    lab = write_lab(tmp_path / "lab", ["NILM", "HSIL"])
    options = ["--slide-labels", lab.slide_labels, "--epochs=999", "--crop=128"]
    command = [*COMMAND, "train", *lab.data, "-o", lab.output, *options]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for((lab.output / "checkpoint.safetensors").exists)
        loaders = process.children(recursive=True)
        process.send_signal(signal.SIGTERM)
    if not loaders:
        pytest.skip("one core has no loader process")
    wait_for(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in loaders), 10
    )
