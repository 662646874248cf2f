import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from cervscan.common import boxes as geometry
from cervscan.engines.engine import ActiveAnchors
from cervscan.model.anchors import anchor_grid, decode_boxes, encode_boxes
from cervscan.screening.candidates import Candidates, window_candidates
from cervscan.screening.grid import Grid
from cervscan.screening.merge import merge

seeds, shifts = st.integers(0, 2**32 - 1), st.tuples(st.integers(0, 576), st.integers(0, 576))


def seen_by_windows(boxes, grid, rng, cut):
    """What an honest detector reports: each box, a little off, cut by the window or not."""
    parts = []
    for corner in grid.corners():
        window = np.append(corner, corner + 640).astype(float)
        visible = geometry.intersection(boxes, window)
        if cut:
            found = visible[geometry.sizes(visible).min(1) > 8]
        else:
            found = boxes[
                (
                    (geometry.centres(boxes) >= window[:2]) & (geometry.centres(boxes) < window[2:])
                ).all(1)
            ]
        scores = rng.dirichlet([1, 1, 1], len(found)) * rng.uniform(0.3, 1, (len(found), 1))
        parts.append(
            Candidates(
                found + rng.uniform(-1, 1, found.shape),
                scores,
                np.tile(corner, (len(found), 1)),
                np.zeros(len(found), int),
            )
        )
    return Candidates.join(parts, 3)


def assert_one_each(boxes, shift, rng, cut):
    boxes = boxes + np.tile(shift, 2)
    grid = Grid(tuple(np.ceil(boxes[:, 2:].max(0)).astype(int)), 64)
    merged = merge(seen_by_windows(boxes, grid, rng, cut), grid)
    assert len(merged) == len(boxes)
    assert np.abs(boxes[:, None] - merged.boxes).max(2).min(1).max() <= 1.01


@given(seeds, shifts, st.booleans())
def test_overlapping_cells_stay_apart_wherever_the_seams_fall(seed, shift, cut):
    rng = np.random.default_rng(seed)
    points = np.argwhere(rng.random((28, 28)) < 0.7) * 32 + 30.0
    assert_one_each(geometry.around(points + rng.uniform(-3, 3, points.shape), 50), shift, rng, cut)


@given(seeds, shifts)
def test_abutting_boxes_of_any_size_come_out_whole(seed, shift):
    rng = np.random.default_rng(seed)
    xs, ys = (np.cumsum(rng.choice([30, 50, 56, 62, 66, 80, 200, 700, 1400], 7)) for _ in "xy")
    boxes = np.array(
        [(xs[i], ys[j], xs[i + 1], ys[j + 1]) for i in range(6) for j in range(6)], float
    )
    assert_one_each(boxes, shift, rng, cut=True)


@given(seeds, shifts)
def test_cells_inside_a_cluster_survive_it(seed, shift):
    rng = np.random.default_rng(seed)
    cells = geometry.around(np.argwhere(np.ones((12, 12))) * 60 + 80.0, 50)
    assert_one_each(np.vstack([cells, [(20, 20, 820, 820)]]), shift, rng, cut=True)


@given(seeds)
def test_suppression_is_the_textbook_greedy_one(seed):
    rng = np.random.default_rng(seed)
    boxes, scores = geometry.around(rng.uniform(50, 250, (150, 2)), 50), rng.random((150, 1))
    boxes += rng.uniform(-12, 12, boxes.shape)
    shapes, kept = shapely.box(*boxes.T), []
    for k in np.argsort(-scores[:, 0]):
        common = shapely.area(shapely.intersection(shapes[k], shapes[kept]))
        if (common <= 0.55 * (shapes[k].area + shapely.area(shapes[kept]) - common)).all():
            kept.append(k)
    merged = merge(
        Candidates(boxes, scores, np.zeros((150, 2), int), np.zeros(150, int)), Grid((640, 640), 64)
    )
    np.testing.assert_array_equal(merged.boxes, boxes[kept])


@given(seeds, st.integers(0, 80), st.sampled_from([0, 3, 40, 1000]))
def test_boxes_that_meet_are_those_that_shapely_finds(seed, count, largest):
    rng = np.random.default_rng(seed)
    corners = rng.integers(-50, 50, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(largest + 1, size=(count, 2))]) / 4
    shapes, first = shapely.linestrings(boxes.reshape(-1, 2, 2)), count // 3
    pairs = sorted((i, j) for i, j in shapely.STRtree(shapes).query(shapes).T if i < j)
    assert sorted(zip(*geometry.touching(boxes), strict=True)) == pairs
    across = [(i, j - first) for i, j in pairs if i < first <= j]
    assert sorted(zip(*geometry.touching(boxes[:first], boxes[first:]), strict=True)) == across


@given(st.integers(1, 12000), st.integers(1, 2000), st.sampled_from([64, 128, 192]))
def test_windows_cover_the_slide_and_none_is_needless(width, height, overlap):
    corners = Grid((width, height), overlap).corners()
    xs, ys = (np.unique(column) for column in corners.T)
    assert len(corners) == len(xs) * len(ys) == len(np.unique(corners, axis=0))
    for starts, side in ((xs, width), (ys, height)):
        assert starts[0] == 0 and (np.diff(starts) == 640 - overlap).all()
        assert starts[-1] + 640 >= side and (starts[:-1] + 640 < side).all()


@given(seeds)
def test_boxes_survive_encoding(seed):
    rng = np.random.default_rng(seed)
    anchors = rng.choice(anchor_grid(640), 20)
    boxes = geometry.around(rng.uniform(0, 640, (20, 2)), rng.uniform(10, 600, (20, 2)))
    np.testing.assert_allclose(
        decode_boxes(encode_boxes(boxes, anchors), anchors), boxes, atol=1e-3
    )


def test_anchors_that_disagree_on_the_class_give_one_cell():
    outputs, which = np.full((8400, 7), -20, np.float32), [1000, 1001]
    outputs[which, :4] = encode_boxes(
        np.array([[300.0, 75, 350, 125]] * 2), anchor_grid(640)[which]
    )
    outputs[which, 4:] = [[0, 20, -20], [0, -20, 20]]
    cells = window_candidates(ActiveAnchors(np.array(which), outputs[which]), np.array([576, 0]))
    np.testing.assert_allclose(cells.boxes, [[876, 75, 926, 125]], atol=1e-3)
    np.testing.assert_allclose(cells.scores, [[0.25, 0.25]], atol=1e-3)
