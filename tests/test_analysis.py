"""The Python interface for researchers."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas
import pytest
from helpers import annotated, run

import cervscan
from cervscan.cli.main import main
from cervscan.slides.synthetic import write_slide


@pytest.fixture(params=["screened", "stored"])
def result(request, slide, tmp_path):
    screening = cervscan.detect(slide, all_cells=True, output=tmp_path)
    return screening if request.param == "screened" else cervscan.load(tmp_path)[0]


def test_the_frame_is_detections_csv(result, tmp_path):
    stored = pandas.read_csv(tmp_path / "smear.tiff/detections.csv")
    pandas.testing.assert_frame_equal(result.to_pandas(), stored)


def test_crops_and_plots_are_centred_on_their_cells(result, smear):
    x, y = result.detections.boxes_level0[2].reshape(2, 2).mean(0).round().astype(int)
    (crop,) = result.crops(result.ids()[2:3], side_px=64).values()
    assert np.abs(crop - smear[0][y - 32 : y + 32, x - 32 : x + 32].astype(int)).mean() < 3
    crops = result.crops(side_px=64)
    assert list(crops) == result.ids() and (crops[result.ids()[2]] == crop).all()
    dots = np.vstack([each.get_offsets() for each in result.plot().collections])
    assert len(dots) == len(result.detections) and np.abs(dots - (x, y)).max(1).min() <= 0.5


def test_features_tell_abnormal_cells_from_normal_ones(result, smear):
    features, cells = result.features(), result.detections
    assert features.index.tolist() == result.ids()
    pandas.testing.assert_frame_equal(result.features(features.index[::-7]), features[::-7])
    middles = cells.boxes_level0.reshape(-1, 2, 2).mean(1)
    distances = np.linalg.norm(smear[1][:, None] - middles, axis=2)
    vectors = features.to_numpy()[distances.argmin(1)]
    apart = np.linalg.norm(vectors[:, None] - vectors, axis=2) + np.diag([np.inf] * len(vectors))
    assert (smear[2][apart.argmin(1)] == smear[2]).all()


def test_a_result_is_shown_briefly_and_as_text(screened):
    urgent, *_, failed = cervscan.load(screened)
    assert len(repr(urgent)) < 300 and len(repr(cervscan.detect(urgent.path))) < 300
    assert "&lt;i&gt;urgent" in urgent._repr_html_() and "failed" in repr(failed)
    assert failed.to_pandas().empty
    with pytest.raises(cervscan.SlideError, match="not screened"):
        failed.crops()


def test_crops_never_come_from_another_slide(slide, smear, tmp_path):
    result = cervscan.detect(shutil.copy(slide, tmp_path / "a.tiff"))
    write_slide(tmp_path / "a.tiff", smear[0][::-1])
    with pytest.raises(cervscan.SlideError, match="another slide"):
        result.crops()


def test_a_script_with_no_main_guard_trains(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # or there would be no loader process
    annotated(tmp_path / "lab", "NILM", "LSIL")
    (tmp_path / "script.py").write_text(
        "import cervscan.training.data.loader as loader, cervscan.training.run as run, cervscan\n"
        "loader._CROPS_PER_WORKER, run.finish = 1, lambda *_: 'trained'\n"
        "run._CALIBRATION_BATCHES = 1\n"
        "print('began', flush=True)\n"
        "print(cervscan.train('lab', 'run', epochs=1, crop_px=128, batch_size=4))\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed.split() == ["began", "trained"]


def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/research.ipynb", 4)
    nbclient.execute(notebook, tmp_path, timeout=300)
    outputs = [each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", ())]
    assert sum("image/png" in each for each in outputs) == 3
    assert (tmp_path / "notebook-output/run/model-int8.onnx").exists()


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_each_help_has_examples_and_whole_summaries(command):
    printed = run(*command, "--help")
    assert "Examples:" in printed and "...\n" not in printed.partition("Commands:")[2]


def test_the_python_interface_can_be_inspected():
    """Notebooks and mocks ask for signatures, which must not need a lazily imported name."""
    public = [getattr(cervscan, name) for name in cervscan.__all__]
    functions = [each for each in public if inspect.isfunction(each)]
    for kind in filter(inspect.isclass, public):
        functions += [method for _, method in inspect.getmembers(kind, inspect.isfunction)]
    signatures = {each.__name__: inspect.signature(each) for each in functions}
    assert "slide_labels" in signatures["train"].parameters
    assert "DataFrame" in str(signatures["to_pandas"])
