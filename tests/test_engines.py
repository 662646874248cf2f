import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from helpers import run

import cervscan
from cervscan.engines import select
from cervscan.engines.cuda import cuda_device_count
from cervscan.engines.select import load_engine
from cervscan.engines.torch_engine import fetch_active_anchors
from cervscan.model.files import bundled_model
from cervscan.model.network.fuse import fused
from cervscan.model.weights import load_model, read_tensors

needs_no_gpu = pytest.mark.skipif(cuda_device_count() > 0, reason="a CUDA device is present")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    for precision in ("float", "half", "int8"):
        run("export", bundled_model(), "-o", folder / f"{precision}.onnx", "--precision", precision)
    return folder


@pytest.fixture(scope="module", params=["synthetic", "real"])
def windows(request, smear):
    if request.param == "synthetic":
        return np.stack([smear[0][:640, :640], smear[0][-640:, -640:]])
    paths = sorted((request.getfixturevalue("data") / "cric/val/images").iterdir())[:6]
    fields = [
        cv2.resize(
            cv2.imread(str(p), cv2.IMREAD_COLOR_RGB), (688, 510), interpolation=cv2.INTER_AREA
        )
        for p in paths
    ]
    return np.stack([np.vstack(fields[k : k + 2])[:640, :640] for k in (0, 2, 4)])


def probabilities(outputs):
    rows = torch.from_numpy(outputs)
    return (rows[..., 4:5].sigmoid() * rows[..., 5:].softmax(-1)).numpy()


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("float", 1e-4),
        ("half", 2e-3),
        ("int8", 0.012),
        ("bundled half", 2e-3),
        ("bundled int8", 0.012),
    ],
)
def test_each_export_agrees_with_pytorch(exported, windows, name, tolerance):
    path = bundled_model(name.split()[1]) if " " in name else exported / f"{name}.onnx"
    reference, engine = load_engine(engine="torch", device="cpu"), load_engine(path, device="cpu")
    expected, outputs = reference.predict(windows), engine.predict(windows)
    cells = expected[..., 4] > -1
    assert cells.sum() > 100
    assert np.abs(probabilities(outputs) - probabilities(expected))[cells].mean() < tolerance
    assert np.abs(outputs - expected)[cells][:, :4].mean() < 3 * tolerance
    assert engine.info == replace(reference.info, precision=name.split()[-1])


def test_the_arithmetic_of_the_cuda_engine_on_a_cpu(windows):
    """PyTorch in half precision, and the rows that are fetched, for a window with none too."""
    windows = np.stack([windows[0], np.full_like(windows[0], 255), windows[1]])
    engine = load_engine(engine="torch", device="cpu")
    expected = torch.from_numpy(engine.predict(windows))
    with torch.no_grad():
        halved = fused(load_model(bundled_model())[0]).half()(torch.from_numpy(windows[:1]))
    assert (halved - expected[:1])[expected[:1, :, 4] > -1].abs().mean() < 0.02
    expected[2, 77, 9] = torch.nan
    engine.predict = lambda _: expected.numpy()
    fetched = fetch_active_anchors(expected, -1)
    assert len(fetched[0].rows) and not len(fetched[1].rows) and 77 in fetched[2].anchors
    np.testing.assert_equal(fetched, engine.active_anchors(list(windows), -1))


def test_int8_weights_cannot_saturate_without_vnni():
    tensors = map(onnx.numpy_helper.to_array, onnx.load(bundled_model("int8")).graph.initializer)
    largest = max(np.abs(t.astype(int)).max() for t in tensors if t.dtype == np.int8)
    assert 0 < 2 * 255 * largest <= np.iinfo(np.int16).max


def test_the_graph_for_cuda_has_only_operators_with_cuda_kernels(exported):
    """An operator that is not listed here, or a later opset, may silently run on the CPU."""
    listed = "Add BatchNormalization Cast Concat Conv DeformConv Div Expand Greater"
    listed += " MatMul MaxPool Mul ReduceSum Relu Reshape Resize Shape Sub Transpose"
    for model in map(onnx.load, (bundled_model("half"), exported / "half.onnx")):
        assert [(each.domain, each.version) for each in model.opset_import] == [("", 19)]
        assert {node.op_type for node in model.graph.node} <= set(listed.split())


def test_an_export_names_no_file_of_the_machine(exported):
    assert b".py" not in (exported / "float.onnx").read_bytes().replace(b".pytorch", b"")


def test_onnx_screening_never_imports_torch(slide):
    script = f"import cervscan, sys; cervscan.detect({str(slide)!r}, device='cpu')"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"False"


@needs_no_gpu
@pytest.mark.parametrize("engine", ["auto", "onnx", "torch"])
@pytest.mark.parametrize("driver_devices", [0, 1])
def test_cuda_that_cannot_be_honoured_is_an_error(engine, driver_devices, monkeypatch):
    monkeypatch.setattr(select, "cuda_device_count", lambda: driver_devices)
    with pytest.raises(cervscan.ModelError, match=r"cannot be honoured.*--device cpu"):
        load_engine(engine=engine, device="cuda")


@needs_no_gpu
def test_auto_falls_back_to_the_cpu_and_says_why(monkeypatch):
    monkeypatch.setattr(select, "cuda_device_count", lambda: 1)
    engine = load_engine()
    assert str(engine) == "ONNX Runtime on cpu, int8"
    assert [line.split(" cannot use cuda:0")[0] for line in engine.passed_over] == [
        "PyTorch",
        "ONNX Runtime",
    ]


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_a_truncated_model_is_refused(tmp_path, precision):
    (path := tmp_path / "cut").write_bytes(bundled_model(precision).read_bytes()[:300_000])
    with pytest.raises(cervscan.ModelError, match="not a whole cervscan model"):
        load_engine(path)


def test_a_pickle_is_refused_unread(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    torch.save(Trap(), tmp_path / "model.pt")
    with pytest.raises(cervscan.ModelError, match="not a whole cervscan model"):
        load_engine(tmp_path / "model.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5}, "Upgrade cervscan"),
        ({"mpp": 0}, "out of range"),
        ({"classes": ["NILM", "A"]}, "do not fit"),
        ({"architecture": {"vertex_width": 10**9}}, "do not fit"),
        (None, "no cervscan metadata"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, change, message):
    tensors, metadata = read_tensors(bundled_model())
    metadata = change and {"cervscan": json.dumps(json.loads(metadata["cervscan"]) | change)}
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors", metadata)
    with pytest.raises(cervscan.ModelError, match=message):
        load_engine(tmp_path / "m.safetensors")


def test_a_model_of_format_1_has_its_vertices_at_stride_16(tmp_path):
    tensors, metadata = read_tensors(bundled_model())
    stored = json.loads(metadata["cervscan"]) | {"format_version": 1}
    stored["architecture"].pop("vertex_stride", None)
    safetensors.torch.save_file(tensors, tmp_path / "m", {"cervscan": json.dumps(stored)})
    assert load_engine(tmp_path / "m").info.architecture.vertex_stride == 16


def test_a_model_cannot_read_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        onnx.load(bundled_model("int8")), "m.onnx", save_as_external_data=True, location="other"
    )
    with pytest.raises(cervscan.ModelError, match="not a whole cervscan model"):
        load_engine(tmp_path / "m.onnx")
