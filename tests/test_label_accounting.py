"""Every label file and record is used, or is counted and named."""

import pytest
from helpers import feature, files, image, write_features
from hypothesis import given
from hypothesis import strategies as st

from cervscan import LabelError
from cervscan.datasets.diagnoses import read_diagnoses
from cervscan.datasets.diagnosis_wording import parse_diagnosis
from cervscan.datasets.load import load_dataset
from cervscan.datasets.split import split

BOX = [50, 60, 150, 160]  # in an image of 400 × 250
YOLO_ROW = "0 0.25 0.44 0.25 0.4"
DATUMARO_INFO = dict.fromkeys(
    ("contributor", "date_created", "description", "url", "version", "year"), ""
)


def make_labelme(kind, points):
    return {
        "shapes": [{"label": "HSIL", "shape_type": kind, "points": points}],
        "imagePath": "x.jpg",
    }


def make_cvat(shape, name="a.jpg", subset="default"):
    attributes = f'name="{name}" subset="{subset}" width="400" height="250"'
    return f"<annotations><image {attributes}>{shape}</image></annotations>"


def make_asap(kind, points, group="HSIL"):
    vertices = "".join(f'<Coordinate X="{x},000" Y="{y}.0"/>' for x, y in points)
    attributes = f'Type="{kind}" PartOfGroup="{group}"'
    shape = f"<Annotation {attributes}><Coordinates>{vertices}</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{shape}</Annotations></ASAP_Annotations>"


def make_coco(name="a.jpg", **content):
    mask = {"counts": [100_000], "size": [250, 400]}
    record = {
        "image_id": 1,
        "category_id": 1,
        "bbox": [50, 60, 100, 100],
        "iscrowd": 1,
        "segmentation": mask,
    }
    images, categories = [{"id": 1, "file_name": name}], [{"id": 1, "name": "HSIL"}]
    return {"images": images, "categories": categories, "annotations": [record], **content}


@pytest.mark.parametrize(
    ("texts", "picture"),
    [
        (
            {"a.json": make_labelme("rectangle", [[150, 160], [50, 60]]), "classes.txt": "HSIL"},
            "a.jpg",
        ),
        ({"a.json": make_labelme("circle", [[100, 110], [130, 150]])}, "a.jpg"),
        ({"a.json": make_labelme("point", [[100, 110]])}, "a.jpg"),
        (
            {"l.xml": make_cvat('<box label="HSIL" xtl="50" ytl="60" xbr="150" ybr="160"/>')},
            "a.jpg",
        ),
        ({"l.xml": make_cvat('<polygon label="HSIL" points="50,60;150,70;90,160"/>')}, "a.jpg"),
        (
            {"l.xml": make_cvat('<ellipse label="HSIL" cx="100" cy="110" rx="50" ry="50"/>')},
            "a.jpg",
        ),
        (
            {
                "l.xml": make_cvat(
                    '<mask label="HSIL" left="50" top="60" width="100" height="100"/>'
                )
            },
            "a.jpg",
        ),
        ({"a.xml": make_asap("Polygon", [(50, 60), (150, 70), (90, 160)])}, "a.jpg"),
        ({"a.xml": make_asap("Dot", [(100, 110)])}, "a.jpg"),
        ({"l.json": make_coco(info=DATUMARO_INFO)}, "a.jpg"),
        ({"annotations/a.txt": YOLO_ROW, "annotations/classes.txt": "HSIL"}, "images/a.jpg"),
        ({"labels/a.txt": YOLO_ROW, "obj.names": "HSIL"}, "JPEGImages/a.jpg"),
        (
            {"a.txt": f"{YOLO_ROW} 0.9 0.9 2", "data.yaml": "names: [HSIL]\nkpt_shape: [1, 3]"},
            "a.jpg",
        ),
    ],
)
def test_load_dataset_reads_the_cell(tmp_path, texts, picture):
    dataset = load_dataset(files(tmp_path, texts, picture), 0.25)
    (labelled,) = dataset.images
    assert (labelled.classes, dataset.notes, dataset.dropped) == (("HSIL",), [], {})
    assert labelled.boxes[0] == pytest.approx(BOX)


def test_geojson_pairs_with_an_ome_tiff(tmp_path):
    image(tmp_path / "a.ome.tif")
    write_features(tmp_path / "a.geojson", [feature("HSIL", BOX)])
    for source in (tmp_path, tmp_path / "a.ome.tif"):
        assert load_dataset(source, 0.25).images[0].classes == ("HSIL",)


def test_asap_region_group_is_exhaustive(tmp_path):
    region = make_asap("Rectangle", [(0, 0), (200, 0), (200, 100), (0, 100)], "Region*")
    assert load_dataset(files(tmp_path, {"a.xml": region}), 0.5).images[0].exhaustive_um2 == 5000


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"l.json": make_coco()}, ("HSIL", "a crowd")),
        ({"l.xml": make_cvat('<tag label="HSIL"/>')}, ("HSIL", "a CVAT tag")),
    ],
)
def test_unused_record_is_counted(tmp_path, texts, expected):
    assert load_dataset(files(tmp_path, texts), 0.25).dropped == {expected: 1}


def test_unread_files_are_named(tmp_path):
    texts = {"a.json": make_labelme("point", [[9, 9]]), "b.json": {"boxes": []}, "c.txt": YOLO_ROW}
    assert load_dataset(files(tmp_path, texts), 0.25).notes == [
        "Left out, 2 files that were not read as labels: b.json, c.txt."
    ]


def test_yolo_image_without_a_label_file_is_named(tmp_path):
    image(tmp_path / "b.jpg", 9)
    dataset = load_dataset(files(tmp_path, {"a.txt": YOLO_ROW, "classes.txt": "HSIL"}), 0.25)
    assert dataset.notes == ["1 images have no label file, so no cells: b.jpg."]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"other/b.txt": YOLO_ROW}, r"b\.txt: there is no image for it"),
        ({"a.json": {"boxes": []}}, "no image has a YOLO label file"),
    ],
)
def test_yolo_set_with_unpaired_labels_is_refused(tmp_path, texts, message):
    with pytest.raises(LabelError, match=message):
        load_dataset(files(tmp_path, texts | {"classes.txt": "HSIL"}), 0.25)


NAMES = {"train": "p/1/a", "val": "q/2/b", "test": "r/3/c"}
VOC_LISTS = {"train": "Train", "val": "Validation", "test": "HSIL_test"}


@pytest.mark.parametrize(
    "texts",
    [
        {f"labels/{name}.txt": YOLO_ROW for name in NAMES.values()}
        | {"data.yaml": "names: [HSIL]\ntrain: images/p\nval: images/q\ntest: images/r"},
        {f"cells-{part}.json": make_coco(f"{name}.jpg") for part, name in NAMES.items()},
        {f"{part}.xml": make_cvat("", f"{name}.jpg", part.title()) for part, name in NAMES.items()},
        {f"Annotations/{name}.xml": "<annotation/>" for name in NAMES.values()}
        | {f"ImageSets/Main/{VOC_LISTS[part]}.txt": name for part, name in NAMES.items()},
    ],
    ids=["yolo", "coco", "cvat", "voc"],
)
def test_split_follows_the_sources_own_parts(tmp_path, texts):
    files(root := tmp_path / "set", texts, "images/p/1/a.jpg")
    image(root / "images/q/2/b.jpg", 50)
    image(root / "images/r/3/c.jpg", 100)
    train, val = split([load_dataset(root, 0.25)], [], 0)
    assert [[labelled.path.stem for labelled in side] for side in (train, val)] == [["a"], ["b"]]


def test_source_with_only_withheld_parts_is_refused(tmp_path):
    files(root := tmp_path / "set", {"val.json": make_coco(), "test.json": make_coco("b.jpg")})
    image(root / "b.jpg", 50)
    with pytest.raises(LabelError, match="it has no training part, only test and val"):
        split([load_dataset(root, 0.25)], [], 0)


WORDINGS = {
    "Neg. for intraepithelial lesion or malignancy": "NILM",
    "Negative for intraepithelial lesion or malignancy (NILM)": "NILM",
    "Satisfactory for evaluation. NILM, Candida": "NILM",
    "Negative for squamous lesion; AGC": "AGC",
    "Atypical glandular cells, favor neoplastic": "AGC-FN",
    "Atypical squamous cells, cannot exclude HSIL (ASC-H)": "ASC-H",
    "Adenocarcinoma, not otherwise specified": "Adenocarcinoma",
    "Endocervical adenocarcinoma in situ": "AIS",
    "Non-keratinizing squamous cell carcinoma": "SCC",
    "Carcinoma in situ": "HSIL",
    "HSIL with features suspicious for invasion": "HSIL",
    "CIN 2/3": "HSIL",
    "CIN II/III": "HSIL",
    "LSIL and AGC": "AGC",
    "Epithelial cell abnormality: ASC-US": "ASC-US",
    "NILM (previous HSIL)": None,
    "NILM; HSIL": None,
    "No HSIL": None,
    "Cannot exclude malignancy": None,
    "Candida": None,
}


@pytest.mark.parametrize(("text", "expected"), WORDINGS.items())
def test_parse_diagnosis_accepts_only_whole_wordings(text, expected):
    assert parse_diagnosis(text) == parse_diagnosis(f" {text.upper()}.") == expected


@given(
    st.sampled_from(list(WORDINGS)),
    st.sampled_from(["previous", "rule out", "not", "?x", "history of"]),
)
def test_parse_diagnosis_refuses_any_unknown_qualifier(text, qualifier):
    assert (
        parse_diagnosis(f"{qualifier} {text}") is parse_diagnosis(f"{text} ({qualifier})") is None
    )


def test_unknown_diagnoses_are_named_once_and_can_be_mapped(tmp_path):
    (table := tmp_path / "d.csv").write_text("slide,label\na,Pap II\nb,pap  ii\nc,Pap IIID")
    slides = {tmp_path / f"{name}.svs": f"{name}.svs" for name in "abc"}
    with pytest.raises(
        LabelError, match=r"labels: 'Pap II' \(line 2\), 'Pap IIID' \(line 4\)\. Use"
    ):
        read_diagnoses(table, slides)
    (tmp_path / "cervscan.toml").write_text('[diagnoses]\n"Pap II" = "NILM"\n"Pap IIID" = "LSIL"')
    assert list(read_diagnoses(table, slides).by_slide.values()) == ["NILM", "NILM", "LSIL"]
