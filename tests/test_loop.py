"""From reviews to a new model, and a verdict on it."""

import json
import shutil

import numpy as np
import pytest
from helpers import QUICK, run
from stations import Reviewer, station

import cervscan
from cervscan.common.errors import LabelError
from cervscan.datasets.load import load_dataset
from cervscan.model.files import bundled_model
from cervscan.slides.synthetic import draw_smear, write_slide
from cervscan.training.plan import make_plan
from cervscan.training.settings import TrainingSettings


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    """Synthetic slides, two for each patient. Those of patients 0 to 4 are abnormal."""
    scans, results = tmp_path_factory.mktemp("scans"), tmp_path_factory.mktemp("lab") / "results"
    for k in range(20):
        write_slide(scans / f"{k}.tiff", draw_smear(448, 4 * (k < 10), k)[0])
    table = ["Slide,Patient ID", *(f"{k},P{k // 2}" for k in range(20))]
    (cases := results.with_name("cases.csv")).write_text("\n".join(table))
    cervscan.detect_many(scans, results, cases=cases)
    with station(results) as (link, _):
        ada, ben = Reviewer(link, "Ada"), Reviewer(link, "Ben")
        for k in range(20):
            slide = ada.open(f"{k}.tiff")
            slide.decide(slide.listed[:3], "LSIL" if k < 10 else "Not a cell")
            slide.sign("LSIL" if k < 10 else "NILM")
        first = ben.open("0.tiff")
        first.decide(first.listed[:1], "HSIL")
        first.decide(first.listed[3:4], "Trichomonas")
        ben.open("1.tiff").sign("NILM")
        overruled = [("0" * 32, "", [100, 100, 150, 150])]
        ben.open("19.tiff").decide(overruled, "ASC-US").raise_for_status()
        ben.open("18.tiff").decide(overruled, "NILM").raise_for_status()
    return scans, results


def test_only_undisputed_reviews_are_learnt_and_patients_stay_on_one_side(reviewed, tmp_path):
    plan = make_plan(TrainingSettings((reviewed[1],), tmp_path, base=bundled_model()))
    images = {image.path.stem: image for image in (*plan.train, *plan.val)}
    assert plan.info.classes == plan.base[1].classes
    assert [images[k].classes for k in ("0", "2", "19")] == [("LSIL",) * 2, ("LSIL",) * 3, ()]
    assert images["18"].classes == ("NILM",)
    assert [images[k].diagnosis for k in ("0", "1", "19")] == ["LSIL", None, "NILM"]
    listed = cervscan.detect(images["2"].path).detections
    assert (listed.locate(images["2"].boxes) >= 0).all()
    held_out = sorted(int(image.path.stem) for image in plan.val)
    assert np.diff(held_out)[::2].tolist() == [1, 1] and held_out[0] % 2 == held_out[2] % 2 == 0
    assert {image.diagnosis for image in plan.val} == {"LSIL", "NILM"}


def test_slides_that_have_moved_are_named(reviewed, tmp_path):
    results = shutil.copytree(reviewed[1], tmp_path / "results")
    for summary in results.glob("1?.tiff/summary.json"):
        summary.write_text(summary.read_text().replace(str(reviewed[0]), "/gone"))
    dataset = load_dataset(results)
    assert len(dataset.images) == 10 and "moved or changed" in " ".join(dataset.notes)
    (results / "reviews.sqlite").unlink()
    with pytest.raises(LabelError, match="cervscan review"):
        load_dataset(results)


def test_a_results_folder_is_evaluated_by_its_own_sign_outs(reviewed, tmp_path):
    figures = cervscan.evaluate(reviewed[1], tmp_path)
    assert (len(figures["slides"]), figures["abnormal_slides"]["LSIL+"]) == (19, 9)
    assert "Left out, rows that reviewers disagree on: 1.tiff." in figures["warnings"]


@pytest.mark.whole_run
def test_one_command_ends_with_a_verdict_and_a_fast_model(reviewed, tmp_path):
    scans, results = reviewed
    before = sorted(
        (path, path.stat().st_mtime_ns) for each in reviewed for path in each.rglob("*")
    )
    printed = run("train", results, "-o", tmp_path, "--epochs=1", *QUICK)
    assert "against the old: too few cases to tell" in printed and "needs 5 or more" in printed
    assert before == sorted((p, p.stat().st_mtime_ns) for each in reviewed for p in each.rglob("*"))
    figures = json.loads((tmp_path / "evaluation.json").read_text())
    assert figures["comparison"]["model"] == "the bundled model" and len(figures["slides"]) == 4
    assert figures["comparison"]["figures"]["confirmed_cells_listed"]["old"]["value"] == 100

    model = tmp_path / "model.safetensors"
    assert "int8" in cervscan.detect(scans / "0.tiff", model=model, device="cpu").engine
    shutil.copy(bundled_model(), model)  # the export beside it is now another model's
    assert "PyTorch" in cervscan.detect(scans / "0.tiff", model=model, device="cpu").engine
