import gzip
import json
import resource
import subprocess
import zipfile
from collections import Counter

import numpy as np
import pytest
import tifffile
from helpers import COMMAND, feature, files, image, write_features
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cervscan import CervscanError, LabelError
from cervscan.datasets.load import load_dataset
from cervscan.datasets.qupath import read_qupath, read_region
from cervscan.datasets.taxonomy import Taxonomy, choose_taxonomy
from cervscan.model.bethesda import standard_name
from cervscan.training.data.views import OpenViews

CELLS = [("HSIL", 50, 60, 150, 160), ("NILM", 200, 100, 300, 200)]  # in an image of 400 × 250
HEADER = "image_id,image_filename,bethesda_system,nucleus_x,nucleus_y"
CRIC_ROWS = ["7,a.png,HSIL,100,110", "7,a.png,Negative for intraepithelial lesion,250,150"]
TAXONOMY = Taxonomy(("NILM", "LSIL", "HSIL"), ("NILM",))


def coco(image_id, *extra):
    boxes = [
        {"image_id": image_id, "category_id": k, "bbox": [x, y, 100, 100]}
        for k, (_, x, y, _, _) in enumerate(CELLS, 3)
    ]
    categories = [{"id": 3, "name": "hsil"}, {"id": 4, "name": "normal"}]
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": categories,
        "annotations": [*boxes, *extra],
    }


VOC_BOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
VOC = "".join(f"<object><name>{n}</name>{VOC_BOX.format(*box)}</object>" for n, *box in CELLS)
CRIC_CELLS = [
    {"bethesda_system": n, "nucleus_x": x + 50, "nucleus_y": y + 50} for n, x, y, _, _ in CELLS
]
OUTLINES = [
    {"image_id": 1, "category_id": k, "segmentation": [[x0, y0, x1, y0, x1, y1]]}
    for k, (_, x0, y0, x1, y1) in enumerate(CELLS, 3)
]
NESTED = feature("Region*", (0, 0, 400, 250))
NESTED["properties"]["childObjects"] = [
    feature(name, box) | {"properties": {"classification": text}}
    for (name, *box), text in zip(CELLS, ['{"name": "HSIL"}', "NILM"], strict=True)
]
LAYOUTS = {
    "CRIC": ({"classifications.csv": "\n".join([HEADER, *CRIC_ROWS])}, "images/a.jpg"),
    "CRIC json": (
        {"c.json": [{"image_id": 7, "image_name": "a.png", "classifications": CRIC_CELLS}]},
        "a.jpg",
    ),
    "COCO": ({"annotations/all.json": coco(1)}, "images/a.jpg"),
    "COCO by name": (
        {"all.json": coco("a.jpg", {"image_id": "a.jpg", "category_id": 3, "bbox": [5, 5, 1, 40]})},
        "a.jpg",
    ),
    "Pascal VOC": (
        {"Annotations/a.xml": f"<annotation>{VOC}</annotation>"},
        "JPEGImages/a.jpg",
    ),
    "YOLO": (
        {
            "data.yaml": "names: [nilm, Hsil]",
            "labels/a.txt": "1 .25 .44 .25 .4\n\n0 .625 .6 .25 .4\n",
        },
        "images/a.jpg",
    ),
    "YOLO outline": (
        {
            "classes.txt": "NILM\r\nHSIL\r\n",
            "a.txt": "1 .125 .24 .375 .24 .2 .64\n0 .625 .6 .25 .4",
        },
        "a.jpg",
    ),
    "YOLO with confidence, from Label Studio": (
        {
            "classes.txt": "NILM\nHSIL",
            "labels/0a1b2c3d-a.txt": "1 .25 .44 .25 .4 .9\n0 .625 .6 .25 .4 .8",
        },
        "images/a.jpg",
    ),
    "YOLO from CVAT": (
        {"obj.names": "NILM\nHSIL", "obj_train_data/a.txt": "1 .25 .44 .25 .4\n0 .625 .6 .25 .4"},
        "obj_train_data/a.jpg",
    ),
    "COCO outlines": ({"all.json": coco(1) | {"annotations": OUTLINES}}, "a.jpg"),
    "QuPath nested, with classes as text": ({"a.geojson": NESTED}, "a.jpg"),
    "Tianchi": (
        {"a.json": [{"x": x, "y": y, "w": 100, "h": 100, "class": n} for n, x, y, _, _ in CELLS]},
        "a.jpg",
    ),
    "QuPath": ({"a.jpg.geojson": [feature(name, box) for name, *box in CELLS]}, "a.jpg"),
}


def assert_cells(dataset):
    (labelled,) = dataset.images
    assert labelled.classes == ("HSIL", "NILM")
    np.testing.assert_allclose(labelled.boxes, [cell[1:] for cell in CELLS])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_gives_the_same_cells(tmp_path, layout):
    dataset = load_dataset(files(tmp_path, *LAYOUTS[layout]), 0.25)
    assert layout.startswith(dataset.format)
    assert dataset.dropped == Counter(
        {("HSIL", "1 px wide or less"): 1} if "name" in layout else {}
    )
    assert_cells(dataset)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_is_read_or_named(tmp_path, layout):
    files(tmp_path, *LAYOUTS[layout])
    rng, refusals = np.random.default_rng(0), 0
    for name in LAYOUTS[layout][0]:
        clean = (tmp_path / name).read_bytes()
        for _ in range(150):
            at, junk = (
                rng.integers(len(clean)),
                rng.choice(
                    [b"", b"-", b"null", b"[]", b"NaN", b"\xff", b'"', b",", b"1e999", b"\n"]
                ),
            )
            (tmp_path / name).write_bytes(clean[:at] + junk + clean[at + rng.integers(6) :])
            try:
                assert all(
                    np.isfinite(each.boxes).all() for each in load_dataset(tmp_path, 0.25).images
                )
            except CervscanError as error:
                assert str(tmp_path) in str(error)
                refusals += 1
        (tmp_path / name).write_bytes(clean)
    assert refusals > 20


@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff", "My labels\n\n", "sep=;\n"]),
    st.sampled_from([str, str.upper, '"{}"'.format, " {} ".format]),
    st.permutations(range(5)),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, separator, ending, opening, style, order
):
    lines = [
        separator.join(style(line.split(",")[k]) for k in order) for line in [HEADER, *CRIC_ROWS]
    ]
    text = opening + ending.join([*lines[:2], separator * 4, "", lines[2], ""])
    assert_cells(
        load_dataset(files(tmp_path_factory.mktemp("table"), {"classifications.csv": text}))
    )


@pytest.mark.parametrize(
    ("layout", "name", "line", "message"),
    [
        ("CRIC", "classifications.csv", "7,a.png,HSIL,abc,1", r"csv, line 4.*'abc'"),
        ("CRIC", "classifications.csv", "7,b.png,HSIL,1,1", r"csv, line 4.*no image 'b.png'"),
        ("CRIC", "classifications.csv", "7,a.png,HSIL,900,1", r"csv, line 4.*outside"),
        ("CRIC", "classifications.csv", '7,a.png,HSIL,"1,100",1', r"line 4.*thousands"),
        ("CRIC", "classifications.csv", "7,a.png,HSIL,1.100,1", r"line 4.*thousands"),
        ("YOLO", "labels/a.txt", "5 .1 .1 .1 .1", r"a.txt, line 5.*no class 5"),
        ("YOLO", "labels/a.txt", "0 100 110 50 50", r"a.txt, line 5.*fractions"),
    ],
)
def test_a_broken_label_names_its_line(tmp_path, layout, name, line, message):
    texts, picture = LAYOUTS[layout]
    with pytest.raises(LabelError, match=message):
        load_dataset(files(tmp_path, texts | {name: f"{texts[name]}\n{line}"}, picture), 0.25)


def test_decimal_commas(tmp_path):
    texts, picture = LAYOUTS["YOLO"]
    labels = {"labels/a.txt": "1 0,250 0,44 0,25 0,4\r0 0,625 0,6 0,25 0,4"}
    assert_cells(load_dataset(files(tmp_path, texts | labels, picture), 0.25))


def test_images_with_no_scale_need_mpp(tmp_path):
    with pytest.raises(CervscanError, match="--mpp"):
        load_dataset(files(tmp_path, *LAYOUTS["YOLO"]))


@pytest.mark.parametrize("packing", ["geojson.gz", "geojson.zip", "zip"])
def test_packed_geojson(tmp_path, packing):
    text = json.dumps(LAYOUTS["QuPath"][0]["a.jpg.geojson"])
    path = files(tmp_path, {}) / f"a.{packing}"
    if packing.endswith("gz"):
        path.write_bytes(gzip.compress(text.encode()))
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.geojson", text)
    assert_cells(load_dataset(tmp_path, 0.25))


@pytest.mark.parametrize("version", ["0.4.4", "0.7.0"])
def test_real_qupath_exports(data, version):
    path = data / "qupath" / f"export-{version}.geojson"
    labels = read_qupath(path, json.loads(path.read_text()), path).labels
    assert [label.name for label in labels[:3]] == ["HSIL", "A: B", "(no class)"]
    assert labels[0].box == labels[3].box == (10, 20, 110, 70) and labels[4].is_point


def test_real_cric(data):
    images = load_dataset(data / "cric/val").images
    counts = Counter(name for each in images for name in each.classes)
    assert counts == {"NILM": 809, "ASC-US": 57, "LSIL": 188, "ASC-H": 164, "HSIL": 132, "SCC": 50}


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("ascus", "ASC-US"),
        ("ASC_US", "ASC-US"),
        (" asch", "ASC-H"),
        ("Negative for x", "NILM"),
        ("ＡＳＣ－ＵＳ", "ASC-US"),
        ("NILM: Superficial", "NILM"),
        ("HSIL：CIN3", "HSIL"),
        ("Tumor: Negative", "Tumor: Negative"),
        ("Candida ", "Candida"),
    ],
)
def test_spellings(spelling, name):
    assert standard_name(spelling) == name


def known(folder, *points):
    """Name the classes that are exhaustive at each point, for each image."""
    return [
        [
            "".join(c[0] for c in np.array(TAXONOMY.classes)[row])
            for row in TAXONOMY.known_at(each, np.array(points))[0]
        ]
        for each in load_dataset(folder, 0.25).images
    ]


def test_qupath_regions_say_where_labels_are_exhaustive(tmp_path):
    areas = [
        ("Region*", (0, 0, 200, 250)),
        ("Ignore*", (0, 0, 20, 20)),
        ("Not a cell", (380, 0, 400, 20)),
    ]
    write_features(
        files(tmp_path, {}) / "a.geojson",
        [feature(*a) for a in areas] + [feature(n, b) for n, *b in CELLS],
    )
    assert known(tmp_path, (100, 100), (10, 10), (250, 150), (390, 10)) == [["NLH", "", "", "NLH"]]


def test_corrected_detections_do_not_vouch_for_normal_cells(tmp_path):
    listed = [
        feature(name, (k, 0, k + 50, 50), "detection")
        for k, name in enumerate(["HSIL", "LSIL", "NILM"])
    ]
    write_features(
        files(tmp_path, {}) / "a.geojson", [feature("Region*", (0, 0, 400, 250)), *listed]
    )
    assert known(tmp_path, (100, 100)) == [["LH"]]


def test_stray_labels_do_not_widen_what_a_source_vouches_for(tmp_path):
    write_features(files(tmp_path, {}) / "a.geojson", [feature("Region*", (0, 0, 400, 250))])
    write_features(files(tmp_path, {}, "b.jpg") / "b.geojson", [feature("NILM", (0, 0, 50, 50))])
    files(tmp_path, {"c.json": []}, "c.jpg")
    assert known(tmp_path, (100, 100)) == [["LH"], [""]]


def test_tianchi_rois_and_negative_slides(tmp_path):
    files(
        tmp_path,
        {"a.json": [{"x": 0, "y": 0, "w": 99, "h": 99, "class": c} for c in ("roi", "HSIL")]},
    )
    for name in ("neg_0/b.jpg", "pos_1/c.jpg", "test/d.jpg", "test/neg/e.jpg", "f.jpg"):
        image(tmp_path / name)
    assert known(tmp_path, (50, 50), (200, 200)) == [["LH", ""], ["LH", "LH"]]
    assert load_dataset(tmp_path, 0.25).unannotated_images == 4


@pytest.mark.parametrize(
    ("stated", "classes"), [('"abnormal"', "LH"), ('["hsil"]', "H"), ('"none"', "")]
)
def test_a_source_states_its_coverage_and_negative_slides(tmp_path, stated, classes):
    files(
        tmp_path,
        {"all.json": coco(1), "cervscan.toml": f'exhaustive = {stated}\nnegative = "clear/*"'},
    )
    image(tmp_path / "clear/b.jpg")
    image(tmp_path / "unread.jpg")
    assert known(tmp_path, (5, 5)) == [[classes], ["LH"]]


def test_selecting_and_merging_classes(tmp_path, screener):
    names = ["NILM", "ascus", "HSIL", "scc", "flora"]
    write_features(
        files(tmp_path, {}) / "a.geojson",
        [feature(n, (60 * k, 0, 60 * k + 50, 50)) for k, n in enumerate(names)],
    )
    images, base = load_dataset(tmp_path, 0.25).images, screener.engine.info
    assert choose_taxonomy(images, base).classes == ("NILM", "flora", "ASC-US", "HSIL", "SCC")
    taxonomy = choose_taxonomy(images, base, ["asc-us", "High"], {"High": ["hsil", "SCC"]})
    applied = taxonomy.apply(images[0], dropped := Counter())
    assert (taxonomy.normal, applied.classes) == ((), ("ASC-US", "High", "High"))
    assert applied.ignored.bounds == (240, 0, 290, 50) and sum(dropped.values()) == 2
    with pytest.raises(LabelError, match="no class 'flura'"):
        choose_taxonomy(images, base, ["flura"])


def test_each_yolo_export_has_its_own_class_list(tmp_path):
    for name, classes in {"one": "HSIL\nNILM", "two": "NILM\nHSIL"}.items():
        texts = {"classes.txt": classes, "labels/a.txt": "0 .5 .5 .1 .1"}
        files(tmp_path / name, texts, "images/a.jpg")
    assert [each.classes for each in load_dataset(tmp_path, 0.5).images] == [("HSIL",), ("NILM",)]
    (tmp_path / "one/data.yaml").write_text("names: [LSIL]")
    with pytest.raises(LabelError, match="disagree on class 0"):
        load_dataset(tmp_path, 0.5)


def test_a_turned_box_and_a_mask(tmp_path):
    turned = {"bbox": [60, 85, 80, 30], "attributes": {"rotation": 90}}
    mask = {"bbox": [], "segmentation": {"size": [250, 400], "counts": [2520, 40, 210, 40, 97190]}}
    records = [each | {"image_id": 1, "category_id": 3} for each in (turned, mask)]
    (labelled,) = load_dataset(
        files(tmp_path, {"a.json": coco(1) | {"annotations": records}}), 1
    ).images
    np.testing.assert_allclose(labelled.boxes, [[85, 60, 115, 140], [10, 20, 12, 60]])


@pytest.mark.parametrize("layout", ["YOLO", "COCO", "QuPath"])
def test_labels_stay_on_their_cells_in_a_turned_photograph(tmp_path, layout):
    texts, picture = LAYOUTS[layout]
    if layout == "QuPath":  # it shows the pixels as they are stored
        texts = {
            "a.geojson": [feature(n, (y0, 400 - x1, y1, 400 - x0)) for n, x0, y0, x1, y1 in CELLS]
        }
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (250, 400)).save(files(tmp_path, texts, picture) / picture, exif=exif)
    assert_cells(load_dataset(tmp_path, 0.25))


def point(name, x, y):
    return feature(name, (0, 0, 1, 1)) | {"geometry": {"type": "Point", "coordinates": [x, y]}}


BOX = (50, 60, 150, 160)


@pytest.mark.parametrize(
    ("objects", "classes"),
    [
        ([feature("SCC", BOX, "detection"), feature("Not a cell", BOX)], ()),
        ([feature("SCC", BOX, "detection"), point("Not a cell", 110, 100)], ()),
        ([feature("SCC", BOX, "detection"), feature("Not a cell", (0, 0, 400, 250))], ()),
        ([feature("SCC", BOX, "detection"), feature("LSIL", (85, 95, 115, 125))], ("LSIL",)),
        ([feature("SCC", BOX, "cell"), feature("LSIL", (110, 60, 210, 160))], ("SCC", "LSIL")),
        ([feature("HSIL*", BOX), feature("Other*: x", BOX), feature("HSIL", BOX, "tile")], ()),
        ([feature("HSIL", BOX) | {"geometry": {"type": "MultiPoint", "coordinates": []}}], ()),
    ],
)
def test_which_qupath_objects_are_cells(tmp_path, objects, classes):
    write_features(files(tmp_path, {}) / "a.geojson", objects)
    assert load_dataset(tmp_path, 0.25).images[0].classes == classes


def test_cells_and_tiles_are_not_regions(tmp_path):
    drawn = [feature("Region*", (k, 0, k + 9, 9), kind) for k, kind in enumerate(["cell", "tile"])]
    write_features(files(tmp_path, {}) / "a.geojson", [*drawn, feature("Region*", BOX)])
    assert read_region(tmp_path / "a.geojson").bounds == BOX
    assert load_dataset(tmp_path, 0.25).images[0].exhaustive_area.bounds == BOX


def test_two_labels_on_one_cell_are_reported_and_neither_is_learnt(tmp_path):
    write_features(
        files(tmp_path, {}) / "a.geojson",
        [feature("Region*", (0, 0, 400, 250)), feature("HSIL", BOX), point("NILM", 103, 108)],
    )
    dataset = load_dataset(tmp_path, 0.25)
    assert "feature 2 says HSIL" in dataset.conflicts[0] and not dataset.images[0].classes
    assert known(tmp_path, (100, 100), (300, 100)) == [["", "NLH"]]


def test_labels_keep_their_plane(tmp_path):
    planes = np.random.default_rng(0).integers(255, size=(3, 250, 400, 3), dtype=np.uint8)
    planes[2] //= 4
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, metadata={"axes": "ZYXS"})
    deep = feature("HSIL", BOX)
    deep["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    write_features(tmp_path / "a.ome.geojson", [feature("NILM", BOX), deep])
    (labelled,) = load_dataset(tmp_path, 0.5).images
    assert (labelled.classes, labelled.planes.tolist()) == (("NILM", "HSIL"), [0, 2])
    shown = OpenViews(0.5).read(labelled, *BOX[:2], 100, 100)
    np.testing.assert_array_equal(shown, planes[2, 60:160, 50:150])


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(40))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.yaml", lambda: f"{ALIASES}names: *a40".encode(), "alias"),
        ("data.yaml", lambda: b"names: " + b"[" * 100_000, "nests too deeply"),
        ("cervscan.toml", lambda: b"mpp = " + b"[" * 100_000, "nests too deeply"),
        ("a.geojson", lambda: b"[" * 100_000, "not valid JSON"),
        ("a.geojson.gz", lambda: gzip.compress(b" " * 2**24) * 200, "over the limit"),
        ("a.geojson.gz", lambda: gzip.compress(b"{}," * 2**22) * 20, "over the limit"),
    ],
)
def test_a_file_that_would_exhaust_memory_is_refused_within_a_cap(tmp_path, name, content, cause):
    (files(tmp_path, {}) / name).write_bytes(content())
    done = subprocess.run(
        [*COMMAND, "evaluate", tmp_path, "--mpp=0.5", "--device=cpu"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert name in done.stderr and cause in done.stderr and "Traceback" not in done.stderr
