"""OME-Zarr directories and .ozx archives, read through zarr."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from cervscan.common.errors import SlideError
from cervscan.slides.areas import scanned_areas
from cervscan.slides.image import AS_RGB, Image, Reader, Tiles, check_tiles
from cervscan.slides.ome import order_of_primaries
from cervscan.slides.scale import MICRONS

_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)
_FEWEST_TILE_PX = 256  # each read has a cost of its own, so tiny chunks are read together


class _ZarrTiles(Tiles):
    damage = (*Tiles.damage, EOFError, TypeError, zipfile.BadZipFile)

    def __init__(self, array: Any, axes: str, plane: int, channels: list[int]) -> None:
        self._array, self._axes, self._plane, self._channels = array, axes, plane, channels
        x, y = axes.index("x"), axes.index("y")
        self.size = (array.shape[x], array.shape[y])
        width, height = (-(-_FEWEST_TILE_PX // array.chunks[k]) * array.chunks[k] for k in (x, y))
        self.tile_size = (width, height)

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        width, height = self.tile_size
        where = {
            "c": slice(None),
            "z": self._plane,
            "y": slice(row * height, (row + 1) * height),
            "x": slice(column * width, (column + 1) * width),
        }
        values = self._array[tuple(where.get(axis, 0) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in "yxc"]
        samples = np.atleast_3d(values.transpose([kept.index(a) for a in "yxc" if a in kept]))
        # A chunk that is not stored reads as the fill value, which is mostly 0.
        if (samples == (self._array.fill_value or 0)).all():
            return None
        if not samples.any((0, 1)).all():
            raise ValueError("one channel's chunk is missing")
        return np.ascontiguousarray(samples[..., self._channels])


class ZarrReader(Reader):
    """One image, or the numbered images that bioformats2raw writes."""

    name = "zarr"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._archive = None if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
        try:
            self.areas = scanned_areas(list(self._images()))
        except _DAMAGE as error:
            raise SlideError(
                f"{path}: damaged or incomplete OME-Zarr ({error}). Copy the whole folder again."
            ) from error
        if not self.areas:
            raise SlideError(f"{path}: it holds no OME-Zarr scan. Export it as OME-Zarr again.")

    def close(self) -> None:
        """Each chunk's file is open only while it is read."""
        if self._archive is not None:
            self._archive.close()

    def _images(self) -> Iterator[Image]:
        root = zarr.open_group(
            self._path if self._archive is None else self._archive, mode="r", use_consolidated=False
        )
        if "multiscales" in _attributes(root):
            yield self._image(root, "")
            return
        if self._archive is not None:
            raise SlideError(f"{self._path}: it is not a single OME-Zarr image. Unzip it.")
        names = []
        with suppress(FileNotFoundError, ElementTree.ParseError):
            described = ElementTree.parse(self._path / "OME" / "METADATA.ome.xml")
            names = [each.get("Name", "") for each in described.findall("{*}Image")]
        numbers = [int(each.name) for each in self._path.iterdir() if each.name.isdecimal()]
        for number in range(max(len(names), max(numbers, default=-1) + 1)):
            yield self._image(root[str(number)], names[number] if number < len(names) else "")

    def _image(self, group: Any, name: str) -> Image:
        attributes = _attributes(group)
        pyramid = attributes["multiscales"][0]
        system = pyramid.get("coordinateSystems", [pyramid])[0]  # from version 0.6
        axes = [a if isinstance(a, dict) else {"name": a} for a in system.get("axes", "tczyx")]
        letters = "".join(
            "c" if axis.get("type") == "channel" else axis["name"][0].lower() for axis in axes
        )
        xy = [letters.index("x"), letters.index("y")]
        described = attributes.get("omero", {}).get("channels", [])
        order = order_of_primaries(*([c.get(k, "") for c in described] for k in ("label", "color")))
        levels: list[list[Tiles]] = []
        finest = _scale(pyramid["datasets"][0], xy)
        for dataset in pyramid["datasets"]:
            if ".." in Path(dataset["path"]).parts:
                raise ValueError("a level lies outside the folder")
            array = group[dataset["path"]]
            if "pickle" in json.dumps(array.metadata.to_dict(), default=repr).lower():
                raise SlideError(f"{self._path}: its chunks are pickled, which is unsafe. {AS_RGB}")
            sizes = dict(zip(letters, array.shape, strict=True))
            others = [size for axis, size in sizes.items() if axis not in "czyx"]
            if sizes.get("c", 1) not in (1, 3) or max(others, default=1) > 1:
                raise SlideError(
                    f"{self._path}: it holds several time points, or channels that are not RGB. "
                    f"{AS_RGB}"
                )
            channels = order if sizes.get("c") == 3 else [0]
            levels.append(
                [_ZarrTiles(array, letters, z, channels) for z in range(sizes.get("z", 1))]
            )
            levels[-1][0].stated_downsample = float(_scale(dataset, xy)[0] / finest[0])
            check_tiles(self._path, levels[-1][0])
        mpp = None
        with suppress(KeyError):
            x, y = finest * _scale(pyramid, xy) * [MICRONS[axes[k]["unit"]] for k in xy]
            mpp = (float(x), float(y))
        return Image(levels, name or pyramid.get("name") or "", mpp)


def _attributes(group: Any) -> Any:
    """From version 0.5, OME's attributes have a key of their own."""
    return group.attrs.get("ome", group.attrs)


def _scale(described: Any, axes: list[int]) -> np.ndarray:
    sequences = described.get("coordinateTransformations", ())
    steps = (step for s in sequences for step in s.get("transformations", [s]) if "scale" in step)
    return next((np.array(each["scale"], float)[axes] for each in steps), np.ones(2))
