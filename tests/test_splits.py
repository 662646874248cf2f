"""Which images are trained on, and which are held out."""

import shutil

import pytest
from helpers import feature, files, image, write_features

from cervscan import LabelError
from cervscan.datasets.load import load_dataset
from cervscan.datasets.split import split


@pytest.fixture
def patients(tmp_path):
    for k in range(20):
        image(tmp_path / f"set/p{k // 2}_{k}.png", k)
        write_features(
            tmp_path / f"set/p{k // 2}_{k}.geojson",
            [feature("Region*", (0, 0, 400, 250)), feature("HSIL", (0, 0, 50, 50))],
        )
    (tmp_path / "set/cervscan.toml").write_text("mpp = 0.5\npatient = '(p\\d+)_'")
    return tmp_path / "set"


def test_a_split_is_by_patient_and_seeded(patients):
    splits = [
        [{i.group for i in side} for side in split([load_dataset(patients)], [], seed)]
        for seed in (0, 0, 1)
    ]
    assert splits[0] == splits[1] != splits[2]
    assert all(len(train) == 8 and len(val) == 2 and not train & val for train, val in splits)


@pytest.mark.parametrize(
    ("name", "shade", "message"), [("p99_1", 3, "same image"), ("p1_77", 77, "patient")]
)
def test_a_leak_between_the_sides_is_an_error(patients, tmp_path, name, shade, message):
    image(tmp_path / f"val/{name}.png", shade)
    shutil.copy(patients / "p0_0.geojson", tmp_path / f"val/{name}.geojson")
    shutil.copy(patients / "cervscan.toml", tmp_path / "val")
    with pytest.raises(LabelError, match=message):
        split([load_dataset(patients)], [load_dataset(tmp_path / "val")], 0)


def test_a_sources_own_split_is_kept_and_its_test_part_held_back(tmp_path):
    for shade, part in enumerate(["train", "valid", "test"]):
        image(tmp_path / part / "images/a.png", shade)
    (tmp_path / "data.yaml").write_text("names: {0: HSIL}")
    sides = split([load_dataset(tmp_path, 0.5)], [], 0)
    assert [[each.path.parts[-3] for each in side] for side in sides] == [["train"], ["valid"]]


@pytest.mark.parametrize(
    "texts",
    [
        {"data.yaml": "names: [HSIL]\ntrain: ../x/images/p\nval: images/q\ntest: [C:\\images\\r]"},
        {"data.yaml": "names: [HSIL]\ntrain: 1.txt\nval: 2.txt\ntest: 3.txt"}
        | {f"{k}.txt": f"./images/{name}/a.jpg" for k, name in enumerate("pqr", 1)},
        {"classes.txt": "HSIL"}
        | {
            f"autosplit_{k}.txt": f"{n}/a.jpg"
            for k, n in zip(["train", "val", "test"], "pqr", strict=True)
        },
    ],
)
def test_a_yolo_sets_own_split(tmp_path, texts):
    for name in "pqr":
        files(tmp_path, texts, f"images/{name}/a.jpg")
    assert [each.part for each in load_dataset(tmp_path, 0.5).images] == ["train", "val", "test"]
