"""A spoilt slide is `unreliable` for the right cause, and a sound one is not flagged."""

import zlib

import cv2
import numpy as np
import pytest
import quality as faults
import tifffile
from mosaic import read_fields, write_mosaic

from cervscan.screening.coverage import Cover
from cervscan.slides.synthetic import draw_smear


@pytest.fixture(scope="module")
def disc():
    return draw_smear(1536, 8)[0]


@pytest.fixture
def detect(screener, tmp_path):
    def screen(pixels, mpp=0.5):
        return screener.detect(faults.write(tmp_path / "a.tif", pixels), mpp=mpp)

    return screen


def write_sparse(path, pixels, keep):
    """Leave out each tile that `keep(tile, x, y)` rejects."""
    corners = [(x, y) for y in range(0, len(pixels), 128) for x in range(0, pixels.shape[1], 128)]
    tiles = ((pixels[y : y + 128, x : x + 128], x, y) for x, y in corners)
    stored = (zlib.compress(tile.copy()) if keep(tile, x, y) else b"" for tile, x, y in tiles)
    tifffile.imwrite(path, stored, shape=pixels.shape, dtype="u1", tile=(128, 128), compression=8)
    return path


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_each_fault_is_named_with_a_remedy(detect, disc, fault):
    spoil, mpp, codes = faults.FAULTS[fault]
    # The model takes many drawn cells for normal at half their size, though not real ones (see the
    # next test). So here the scale is wrong by more: centimetres are taken for inches.
    result = detect(spoil(disc), 0.5 / 2.54 if mpp == 0.25 else mpp)
    assert result.status == "unreliable" and codes & set(result.quality.codes)
    assert len(result.quality.codes) == len(result.quality.problems)
    assert all(problem.endswith(")") for problem in result.quality.problems[:1])
    assert sum(result.quality.coverage_mm2.values()) == pytest.approx(result.quality.area_mm2, 0.01)


def test_each_fault_is_named_on_real_cells(data, detect, tmp_path):
    write_mosaic(tmp_path / "val.svs", read_fields(data / "cric/val")[:16])
    pixels = tifffile.imread(tmp_path / "val.svs")
    assert detect(pixels).quality.codes == ("scant",)
    for name, (spoil, mpp, codes) in faults.FAULTS.items():
        result = detect(spoil(pixels), mpp)
        assert codes & set(result.quality.codes), name
        assert "scant" not in result.quality.codes or "scant" in result.reason.split("; ")[-1]


def test_real_liquid_based_slides_are_not_taken_for_another_specimen(data, screener):
    results = [screener.detect(path) for path in sorted(data.glob("lbc/val/*.tiff"))]
    results.append(screener.detect(data / "lbc/train/HSIL_5.tiff"))  # has hardly a normal cell
    assert len(results) == 14
    assert not {code for result in results for code in result.quality.codes} - {"scant"}


def test_real_skin_is_the_wrong_specimen(data, screener):
    assert "wrong_specimen" in screener.detect(data / "slides/CMU-1-Small-Region.svs").quality.codes


def test_a_synthetic_section_is_the_wrong_specimen(detect, disc):
    sheet = cv2.circle(np.ones((1536, 1536, 3)), (768, 768), 700, (0.9, 0.55, 0.75), -1)
    section = cv2.cvtColor(disc, cv2.COLOR_RGB2GRAY)[..., None] * sheet
    assert detect(section.astype(np.uint8)).quality.codes == ("wrong_specimen",)


@pytest.mark.parametrize("sigma_um", [2, 8, 20])
def test_worse_blur_never_scores_better_and_the_map_shows_where(detect, disc, sigma_um):
    result = detect(faults.in_part(faults.blur(sigma_um), 0.5)(disc))
    columns = np.nonzero(result.coverage.labels == Cover.BLURRED)[1]
    assert 0.4 < result.quality.blurred_share < 0.62 and columns.max() <= 12


def test_a_small_share_is_reported_and_is_no_problem(detect, disc):
    pixels = disc.copy()
    pixels[576:896, 576:896] = faults.blur(8)(disc)[576:896, 576:896]
    result = detect(pixels)
    assert result.status == "screened" and "% of the smear could not be judged" in result.reason
    assert 0.096**2 <= result.quality.coverage_mm2["blurred"] <= 0.16**2  # its rim has sharp edges


@pytest.mark.parametrize(
    "keep",
    [
        lambda tile, x, y: x < 1024,
        lambda tile, x, y: not 500 < y < 1000,
        lambda tile, x, y: (x // 128 * 7 + y // 128 * 5) % 3,
        lambda tile, x, y: y > 500 and np.ptp(tile) > 2,
    ],
)
def test_missing_tiles_that_cut_through_cells(screener, disc, tmp_path, keep):
    result = screener.detect(write_sparse(tmp_path / "a.tif", disc, keep), mpp=0.5)
    assert result.quality.codes == ("incomplete",) and 0.2 < result.quality.unjudged_share < 0.45


@pytest.mark.parametrize(("rows", "codes"), [(2200, ("incomplete", "scant")), (3200, ("scant",))])
def test_a_smear_that_the_scanned_area_cuts_short(detect, rows, codes):
    pixels = np.pad(draw_smear(3072, 0)[0], ((256, 0), (0, 0), (0, 0)), constant_values=244)
    assert detect(pixels[:rows]).quality.codes == codes


def test_skipped_glass_and_ink_beside_the_smear_are_fine(screener, disc, tmp_path):
    pixels = np.pad(disc, ((384, 384), (384, 384), (0, 0)), constant_values=244)
    cv2.circle(pixels, (1152, 1152), 1100, (20, 30, 90), 130)
    path = write_sparse(tmp_path / "a.tif", pixels, lambda tile, x, y: np.ptp(tile) > 2)
    quality = screener.detect(path, mpp=0.5).quality
    assert not quality.codes and quality.unjudged_share < 0.01 and quality.coverage_mm2["unscanned"]


def test_gaps_between_sparse_cells_are_fine(screener, tmp_path):
    cell, rng = draw_smear(256, 0), np.random.default_rng(0)
    pixels = np.full((2304, 2304, 3), 244, np.uint8)
    for left, top in rng.integers(2048, size=(25, 2)):
        np.minimum(part := pixels[top : top + 256, left : left + 256], cell[0], out=part)
    path = write_sparse(tmp_path / "a.tif", pixels, lambda tile, x, y: np.ptp(tile) > 2)
    assert screener.detect(path, mpp=0.5).quality.codes == ()


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda p: p[..., 1:2].repeat(3, 2), "not_brightfield"),
        (lambda p: 255 - p, "not_brightfield"),
        (lambda p: np.full_like(p, 240), "empty"),
        (np.zeros_like, "empty"),
        (lambda p: cv2.line(np.full_like(p, 240), (0, 0), (900, 700), (90, 60, 120), 3), "empty"),
    ],
)
def test_a_scan_with_no_smear_never_looks_clean(detect, smear, spoil, code):
    assert code in detect(spoil(smear[0])).quality.codes
