"""Damaged and hostile slides: each is refused, or read with its damage declared."""

import resource
import struct
import subprocess
import zlib

import numpy as np
import pytest
import simplejpeg
import tifffile
from helpers import COMMAND, misses_px, worklist
from PIL import Image

from cervscan import SlideError
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide


def read(path):
    """Return a slide's pixels, and whether any damage was declared."""
    with Slide(path) as slide:
        view = slide.view(Scale(1, 1, ""), 1)
        return view.read(0, 0, 256, 256), len(view.unread_level0) > 0, slide.size


@pytest.fixture(params=["jpeg", "zlib", "png", "jpg"])
def small(request, smear, tmp_path):
    pixels, path = smear[0][384:640, 384:640], tmp_path / "a.tif"
    if request.param in ("png", "jpg"):
        Image.fromarray(pixels).save(path := path.with_suffix(f".{request.param}"))
    else:
        tifffile.imwrite(path, pixels, tile=(128, 128), compression=request.param, metadata=None)
    return path


def mutants(path, change, count):
    """Yield the reading of each seeded mutant that is not refused by name."""
    clean, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(count):
        path.write_bytes(change(bytearray(clean), rng))
        try:
            yield read(path)
        except SlideError as error:
            assert path.name in str(error)


def test_a_mutated_header_never_blanks_cells_in_silence(small):
    def change(content, rng):
        content[rng.integers(260)] = rng.choice([0, 1, 2, 3, 128, 255])
        return content

    def is_what_pillow_reads(pixels):
        """A changed JPEG table makes a sound file of other pixels, which any decoder then gives."""
        return small.suffix == ".jpg" and np.array_equal(pixels, np.asarray(Image.open(small)))

    whole, survivors = read(small)[0], 0
    for pixels, declared, size in mutants(small, change, 400):
        survivors += 1
        blanked = (pixels == 255).all(2) & (whole < 200).all(2)
        # A header that claims a smaller image makes a sound file of that size.
        assert (
            declared or size != (256, 256) or blanked.mean() < 0.05 or is_what_pillow_reads(pixels)
        )
    assert survivors


def test_zeroed_data_is_never_read_as_whole(small):
    def change(content, rng):
        start = rng.integers(700, len(content) - 2100)
        content[start : start + 2000] = bytes(2000)
        return content

    assert all(declared for _, declared, _ in mutants(small, change, 60))


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_a_copy_that_has_only_reserved_its_space(tmp_path, screener, smear, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", smear[0], tile=(256, 256), compression=compression)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    result = screener.detect(path, mpp=0.5)
    assert (
        result.status == "unreliable" and result.quality.unread_mm2 >= 0.4 * result.quality.area_mm2
    )


def test_a_file_that_grows_while_it_is_read_fails(tmp_path, screener, slide):
    (path := tmp_path / "a.tif").write_bytes(slide.read_bytes())

    def grow(done, total):
        with path.open("ab") as file:
            file.write(b"more")

    with pytest.raises(SlideError, match="changed while being read"):
        screener.detect(path, progress=grow)


def test_a_header_that_claims_too_much_is_refused_within_a_cap(tmp_path):
    claims = {"wide": {"ImageWidth": 2**31}, "tile": {"TileWidth": 2**20, "TileLength": 2**20}}
    claims["vast"] = {"ImageWidth": 2**19, "TileWidth": 2**19}
    for name, tags in claims.items():
        tifffile.imwrite(
            path := tmp_path / f"{name}.tif",
            np.ones((16, 16, 3), np.uint8),
            tile=(16, 16),
            metadata=None,
        )
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            for tag, value in tags.items():
                tiff.pages[0].tags[tag].overwrite(value)
    Image.new("RGB", (1, 1)).save(png := tmp_path / "huge.png")
    content = png.read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + content[24:29]
    png.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    subprocess.run(
        [*COMMAND, "detect", tmp_path, "-o", tmp_path / "out", "--mpp=0.5", "--device=cpu"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        timeout=60,
    )
    reasons = {name[:4]: row["reason"] for name, row in worklist(tmp_path / "out").items()}
    assert "too few tiles" in reasons.pop("wide")
    assert len(reasons) == 3 and all("over the limit" in reason for reason in reasons.values())


def test_a_synthetic_kfb(tmp_path, screener, smear):
    """Built to the layout that kfbslide reads, which shows our use of it and no more."""
    pytest.importorskip("kfbslide")
    pixels, nuclei, abnormal = smear
    corners = [(x, y) for y in range(0, 1024, 256) for x in range(0, 1024, 256)]
    tiles = [
        simplejpeg.encode_jpeg(pixels[y : y + 256, x : x + 256].copy(), 90) for x, y in corners
    ]
    index = [
        struct.pack("<4xIIIIf8xI28x", *at, 256, 256, 20, len(t))
        for at, t in zip(corners, tiles, strict=True)
    ]
    start = 96 + 52 + sum(map(len, tiles))
    header = struct.pack("<4s8xIIII36xQf8xI", b"KFB", 16, 1024, 1024, 20, start, 0.5, 256)
    macro = b"\xf1\x02\xee\xee" + struct.pack("<20xI20x", 52) + b"\xff\x02\xee\xee"
    content = b"".join([b"\xf1\x01\xee\xee", header, b"\xff\x01\xee\xee", macro, *tiles, *index])
    (tmp_path / "a.kfb").write_bytes(content)
    result = screener.detect(tmp_path / "a.kfb")
    assert (
        result.reader == "kfbslide"
        and misses_px(nuclei[abnormal], result.detections.boxes_level0).max() < 5
    )
    (tmp_path / "a.kfb").write_bytes(content.replace(tiles[5], bytes(len(tiles[5]))))
    assert screener.detect(tmp_path / "a.kfb").quality.unread_level0 == ((256, 256, 512, 512),)
    (tmp_path / "a.kfb").write_bytes(content[:-100])
    with pytest.raises(SlideError, match="Copy it again"):
        screener.detect(tmp_path / "a.kfb")
