import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COMMAND, feature, run, write_features
from score import coco

import cervscan
from cervscan.common.boxes import around
from cervscan.datasets.diagnoses import read_diagnoses
from cervscan.evaluation.comparison import compare
from cervscan.evaluation.figures import Figures
from cervscan.evaluation.intervals import proportion
from cervscan.evaluation.outcomes import Cells, Outcomes
from cervscan.evaluation.slides import DiagnosedSlide, auc, score_slides
from cervscan.evaluation.tasks import Tasks
from cervscan.model.files import bundled_model
from cervscan.screening.detections import Detections
from cervscan.slides.synthetic import draw_smear, write_slide


def tasks_for(info, points, labels, found_points, scores, images=(0, 0)):
    def cells(at, values, image):
        count = len(at)
        plain = Detections.from_scores(
            around(np.array(at, float), 50), np.array(values), np.zeros(count), info
        )
        known = np.ones((count, 6), bool)
        return Cells(**vars(plain), known=known, image=np.broadcast_to(image, count))

    described = [
        SimpleNamespace(size=(2000, 2000), group=str(k)) for k in range(np.max(images[0]) + 1)
    ]
    truth, found = (
        cells(points, np.eye(6)[labels], images[0]),
        cells(found_points, scores, images[1]),
    )
    return Tasks(Outcomes(described, [2.0] * len(described), truth, found), info)


@pytest.mark.parametrize("seed", range(3))
def test_bucketed_figures_equal_plain_pycocotools(screener, seed):
    rng = np.random.default_rng(seed)
    points, labels = rng.uniform(50, 500, (80, 2)), rng.integers(6, size=80)
    found = np.vstack([points + rng.normal(0, 6, (80, 2)) for _ in range(3)])
    scores = rng.dirichlet(np.ones(6), 240) * rng.uniform(0.1, 1, (240, 1))
    scores = scores.round(4)
    tasks = tasks_for(screener.engine.info, points, labels, found, scores)
    truth = [
        (int(label), [x - 25, y - 25, 50, 50]) for label, (x, y) in zip(labels, points, strict=True)
    ]
    calls = [
        (c, [x - 25, y - 25, 50, 50], s)
        for (x, y), row in zip(found, scores, strict=True)
        for c, s in enumerate(row)
        if s >= 0.001
    ]
    assert list(tasks.headline().values())[:3] == pytest.approx(coco(truth, calls), abs=0.051)


def test_a_worked_example(screener):
    """Image 0 is right. Image 1 has a miss, a normal cell called LSIL, and a call on nothing."""
    points, labels = [(50, 50), (200, 50), (50, 50), (200, 50)], [4, 0, 4, 0]
    scores = np.eye(6)[[4, 0, 2, 1]] * [[0.9], [0.9], [0.8], [0.7]]
    tasks = tasks_for(
        screener.engine.info,
        points,
        labels,
        [(50, 50), (200, 50), (200, 50), (400, 50)],
        scores,
        ([0, 0, 1, 1],) * 2,
    )
    figures = Figures(tasks, 0.5).summary()
    overall, counts = figures["overall"], np.array(figures["confusion"]["counts"])
    assert overall["recall"] == {"value": 50, "interval": [0, 100]}
    assert overall["false_alarms_per_mm2"] == {"value": 0.5, "interval": [0, 1]}
    assert overall["false_alarms_per_1000_normal"]["value"] == 1000
    assert np.argwhere(counts).tolist() == [[0, 0], [0, 2], [4, 4], [4, 6], [6, 1]]


@pytest.mark.parametrize(("current", "expected"), [(0.01, 0.11), (0.15, 0.15), (0.9, 0.21)])
def test_a_threshold_moves_only_into_its_confidence_interval(screener, current, expected):
    """By the binomial table, the 85% quantile of 100 lies between the 80th and the 90th."""
    points = np.argwhere(np.ones((10, 10))) * 100 + 50
    scores = np.eye(6)[[4] * 100] * np.arange(1, 101)[:, None] / 100
    tasks = tasks_for(screener.engine.info, points, [4] * 100, points, scores)
    assert tasks.abnormal.threshold_near(current, 0.85) == expected


def test_only_what_is_labelled_exhaustively_is_scored(slide, smear, tmp_path):
    _, nuclei, abnormal = smear
    upper = nuclei[abnormal & (nuclei[:, 1] < 520)]
    shutil.copy(slide, tmp_path / "a.tiff")
    write_features(
        tmp_path / "a.geojson",
        [feature("Region*", (0, 0, 1024, 520)), *(feature("HSIL", b) for b in around(upper, 50))],
    )
    run("evaluate", tmp_path, "-o", tmp_path / "out", "--model", bundled_model("int8"))
    run("evaluate", tmp_path, "-o", tmp_path / "out")
    kept = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/evaluation*.json"))]
    assert [each["model"] for each in kept] == [str(bundled_model("int8")), "the bundled model"]
    assert all(each["data"] == [str(tmp_path)] for each in kept)
    assert len(list(tmp_path.glob("out/evaluation*.html"))) == 2
    overall = json.loads((tmp_path / "out/evaluation.json").read_text())["overall"]
    assert 0 < len(upper) < abnormal.sum()
    assert overall["abnormal_AP50"]["value"] == 100 and overall["any_cell_AP50"]["value"] is None


def test_auc_counts_pairs():
    rng = np.random.default_rng(0)
    priorities, abnormal = rng.integers(8, size=40), rng.random(40) < 0.4
    pairs = [(a > n) + (a == n) / 2 for a in priorities[abnormal] for n in priorities[~abnormal]]
    assert auc(priorities, abnormal) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize(
    ("part", "whole", "interval"),
    [(4, 9, [13.7, 78.8]), (10, 10, [69.15, 100]), (0, 20, [0, 16.84]), (81, 263, [25.27, 36.76])],
)
def test_a_proportion_has_the_exact_interval_of_the_published_tables(part, whole, interval):
    assert proportion(part, whole)["interval"] == pytest.approx(interval, abs=0.011)


def slides_of(negative, abnormal, alarms=0, diagnosis="HSIL"):
    """Slides of 10 mm² with these priorities. An abnormal one lists a cell unless it has 0."""
    return [
        *(
            DiagnosedSlide(f"n{p}", "NILM", "screened", p, [0.9] * (alarms + k), 10)
            for k, p in enumerate(negative)
        ),
        *(DiagnosedSlide(f"a{p}", diagnosis, "screened", p, [0.8] * (p > 0), 10) for p in abnormal),
    ]


def test_a_table_of_cut_offs_worked_by_hand():
    slides = slides_of([1, 12, 35], [55, 90]) + slides_of([], [8, 25], diagnosis="ASC-US")
    slides.append(DiagnosedSlide("blurred", "LSIL", "unreliable", 2, [], 10))
    figures = score_slides(slides, "").figures
    rows = {row["cut_off"]: row for row in figures["cut_offs"]}
    assert [each["value"] for each in rows[30]["sensitivity"].values()] == [60, 100, 100]
    assert (rows[30]["specificity"]["value"], rows[30]["to_review"]["value"]) == (66.67, 50)
    assert [slide["slide"] for slide in rows[30]["missed"]] == ["a8", "a25"]
    assert not rows[8]["missed"] and rows[55]["sensitivity"]["HSIL+"]["value"] == 100
    assert figures["overall"]["false_alarms_per_negative_mm2"]["value"] == 0.1
    assert all(np.ptp(each["interval"]) > 0.2 for each in figures["overall"].values())


LOW, HIGH = range(1, 31), range(60, 90)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (slides_of(LOW, HIGH, 50), slides_of(LOW, HIGH, 5), "better"),
        (slides_of(LOW, HIGH, 5), slides_of(LOW, HIGH, 50), "worse"),
        (slides_of(LOW, HIGH, 50), slides_of(LOW, [0] * 10 + [70] * 20, 5), "worse"),
        (slides_of(LOW, HIGH, 5), slides_of(LOW, HIGH, 5), "too few cases to tell"),
        (slides_of(LOW, HIGH[:6], 50), slides_of(LOW, HIGH[:6], 5), "too few cases to tell"),
        (slides_of(LOW, [], 50), slides_of(LOW, [], 0), "too few cases to tell"),
    ],
)
def test_fewer_false_alarms_are_better_only_if_no_lost_slide_could_hide(old, new, verdict):
    comparison = compare(*(score_slides(each, "").measured for each in (old, new)))
    assert comparison["verdict"] == verdict and comparison["why"]


def score_random_slides(threshold, alarm_scale=1.0):
    """One model's listed cells on 20 negative and 20 abnormal slides, at a threshold."""
    rng, slides = np.random.default_rng(0), []
    for index in range(40):
        scores = rng.beta(1, 6, 200) * alarm_scale
        scores = np.append(scores, rng.beta(4, 2, 3)) if index % 2 else scores
        listed, diagnosis = scores[scores >= threshold].tolist(), ("NILM", "HSIL")[index % 2]
        slides.append(DiagnosedSlide(str(index), diagnosis, "screened", scores.max(), listed, 10))
    return score_slides(slides, "").measured


@pytest.mark.parametrize("thresholds", [(0.1, 0.4), (0.4, 0.1), (0.1, 0.85)])
def test_compare_finds_no_difference_between_thresholds_of_one_model(thresholds):
    comparison = compare(*map(score_random_slides, thresholds))
    rates = comparison["figures"]
    assert abs(rates["false_alarms_per_negative_mm2"]["difference"]["value"]) > 5
    assert rates["false_alarms_per_negative_mm2_at_equal_recall"]["difference"]["value"] == 0
    assert comparison["verdict"] == "too few cases to tell"


def test_compare_counts_false_alarms_at_the_lower_recall():
    def measure(alarm_scores, confirmed_scores):
        negative = DiagnosedSlide("n", "NILM", "screened", 1, alarm_scores, 2)
        abnormal = DiagnosedSlide("a", "HSIL", "screened", 9, [0.9], 2, confirmed_scores)
        return score_slides([negative, abnormal], "").measured

    old, new = measure([0.2, 0.4, 0.6, 0.7], [0.9, 0.5, 0.3]), measure([0.35, 0.2], [0.3, 0, 0.8])
    row = compare(old, new)["figures"]["false_alarms_per_negative_mm2_at_equal_recall"]
    assert (row["old"]["value"], row["new"]["value"]) == (1, 0.5)  # at thresholds 0.5 and 0.3


def test_thresholds_for_a_recall_and_their_cost(screener):
    points = np.argwhere(np.ones((10, 11))) * 100 + 50
    scores = np.eye(6)[[4] * 110] * np.r_[1:101, 2:22:2][:, None] / 100
    scores[:7] = 0  # seven cells are never found
    tasks = tasks_for(screener.engine.info, points[:100], [4] * 100, points, scores)
    rows = Figures(tasks, 0.5).summary()["thresholds"]
    assert [row["threshold"] for row in rows] == [0.21, 0.11, None]
    assert [row["false_alarms_per_mm2"]["value"] for row in rows[:2]] == [0, 2.5]


def test_a_miss_whose_detection_a_neighbour_took_shows_its_score(slide, smear, screener, tmp_path):
    cell = screener.detect(shutil.copy(slide, tmp_path / "a.tiff")).detections[:1]
    box = cell.boxes_level0[0]
    labels = [feature("HSIL", box), feature("HSIL", box + np.array([12, 0, 12, 0]))]
    write_features(tmp_path / "a.geojson", [feature("Region*", (0, 0, 1024, 1024)), *labels])
    cervscan.evaluate(tmp_path, tmp_path / "out")
    page = (tmp_path / "out/evaluation.html").read_text()
    misses = page[page.index("The worst of 1 misses, 1 of them") : page.rindex("false alarms <")]
    assert f">{cell.abnormality[0]:.2f}<" in misses and "false_alarms" not in page


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    for seed, name in enumerate(["C1_a", "C1_b", "C2", "C3", "C4"]):
        write_slide(folder / f"{name}.tiff", draw_smear(512, 5 * (seed < 2), seed)[0])
    return folder


@pytest.mark.parametrize(
    "text",
    [
        "Slide;Label\nC1_a;HSIL\nc1_b.tiff;CIN 3\nC2;0\nC3;normal",
        "March\n\nPatient ID,Accession,HPV result,Diagnosis\n7,C1,neg,HSIL\n8,C2,pos,Negative\n"
        "9,C3,pos,NILM\n9,C4,,Unsatisfactory\n5,C9,,LSIL\n",
        "slide,adequacy,category,state,sign_outs,Diagnosis\nC1_a.tiff,Satisfactory,HSIL,signed,1,x\n"
        "C1_b.tiff,Satisfactory,HSIL,signed,1,x\nC2.tiff,Satisfactory,NILM,signed,1,x\n"
        "C3.tiff,Satisfactory,NILM,signed,1,x\nC4.tiff,Satisfactory,LSIL,disagreement,2,x\n",
    ],
)
def test_a_labs_table_is_read_as_it_is(lab, tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    found = read_diagnoses(tmp_path / "t.csv", {path: path.name for path in lab.iterdir()})
    named = {path.stem: each for path, each in found.by_slide.items()}
    assert named == {"C1_a": "HSIL", "C1_b": "HSIL", "C2": "NILM", "C3": "NILM"}


def test_two_models_on_whole_slides_without_pytorch(lab, tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "Accession,Diagnosis\nC1,HSIL\nC2,NILM\nC3,NILM\nC7,NILM"
    )
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    models = ["--model=bundled", f"--model={bundled_model('int8')}", "--device=cpu"]
    printed = subprocess.check_output(
        [*COMMAND, "evaluate", lab, "--slide-labels", table, *models],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    figures = json.loads((tmp_path / "cervscan-evaluation/evaluation.json").read_text())
    assert [slide["abnormal"] for slide in figures["slides"]] == [True, True, False, False]
    assert figures["comparison"]["figures"]["AUC"]["difference"] == {
        "value": 0,
        "interval": [-49, 49],
    }
    for words in (
        "too few cases to tell",
        "no slide here: C7",
        "no diagnosis: C4.tiff",
        "Old model",
    ):
        assert words in printed
