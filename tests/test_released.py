"""What earlier releases wrote opens whole. The files in released/ were written by those releases.

Their slides are synthetic, and their networks are four channels wide.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import rows, run, summary

import cervscan
from cervscan.model.architecture import Architecture
from cervscan.model.weights import load_model, load_replay_chunks, save_model
from cervscan.training.plan import make_plan
from cervscan.training.run import fit
from cervscan.training.settings import TrainingSettings

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_model_gives_the_outputs_that_it_gave(release):
    engine = cervscan.Screener(RELEASED / release / "model.safetensors", device="cpu").engine
    window = np.random.default_rng(0).integers(256, size=(1, 640, 640, 3), dtype=np.uint8)
    expected = json.loads((RELEASED / release / "outputs.json").read_text())
    np.testing.assert_allclose(engine.predict(window)[0, ::700], expected, atol=1e-3)
    assert engine.info.provenance.cervscan == release and engine.info.provenance.validation


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_checkpoint_resumes(release, tmp_path):
    shutil.copy(RELEASED / release / "checkpoint.safetensors", tmp_path)
    settings = TrainingSettings(
        (RELEASED / "slides",),
        tmp_path,
        architecture=Architecture((4,) * 5, (1,) * 4, (4,) * 3, 4),
        epochs=2,
        crop_px=128,
        batch_size=4,
        learning_rate=6e-3,
        resume=True,
    )
    steps = []
    info = fit(make_plan(settings), lambda progress: steps.append(progress.step))
    assert steps[0] > 1 and [row["epoch"] for row in rows(tmp_path / "metrics.csv")] == ["1", "2"]
    assert info.architecture == load_model(RELEASED / release / "model.safetensors")[1].architecture


def test_fine_tuning_refuses_to_forget_classes_of_a_model_without_replay_memory(tmp_path):
    network, info = load_model(RELEASED / "0.3.0/model.safetensors")
    save_model(base := tmp_path / "m.safetensors", network, replace(info, classes=("NILM", "AGC")))
    settings = TrainingSettings(
        (RELEASED / "slides",), tmp_path, base=base, classes=("NILM", "AGC", "HSIL")
    )
    with pytest.raises(
        cervscan.LabelError, match=r"no replay memory at 0.5 µm/px, so it would forget AGC,"
    ):
        make_plan(settings)


def test_fine_tuning_checkpoint_of_0_3_0_resumes(tmp_path):
    shutil.copy(RELEASED / "0.3.0/fine-tuning.safetensors", tmp_path / "checkpoint.safetensors")
    base, steps = RELEASED / "0.3.0/model.safetensors", []
    options = {"epochs": 2, "crop_px": 128, "batch_size": 4, "resume": True}
    settings = TrainingSettings((RELEASED / "slides",), tmp_path, base=base, **options)
    fit(make_plan(settings), lambda progress: steps.append(progress.step))
    assert steps[0] > 1 and len(load_replay_chunks(tmp_path / "model.safetensors")) == 1


def test_a_results_folder_loads_and_is_carried_on(tmp_path):
    out = shutil.copytree(RELEASED / "0.2.0/results", tmp_path / "out")
    shutil.copytree(out / "a.tiff", out / "a backup")
    written = {
        path.relative_to(out): path.read_bytes() for path in out.rglob("*.*") if path.is_file()
    }
    a, b, c = cervscan.load(out)
    assert [each.status for each in (a, b, c)] == ["screened", "failed", "failed"]
    assert a.ids() == [row["id"] for row in rows(out / "a.tiff/detections.csv")] != []
    assert b.history()[0].priority == summary(out / "b.tiff/superseded")["priority"]

    run("detect", shutil.copy(RELEASED / "slides/0.tiff", tmp_path / "a.tiff"), "-o", out)
    now = cervscan.load(out)
    assert [each.slide for each in now] == ["a.tiff", "b.tiff", "c.svs"]
    assert now[0].summary.version == cervscan.__version__ and now[0].history()[0].ids() == a.ids()
    present = {path.read_bytes() for path in out.rglob("*") if path.is_file()}
    changed = {path.as_posix() for path, content in written.items() if content not in present}
    assert changed <= {"index.html", "a.tiff/.cervscan-slide", "a.tiff/summary.json"}
