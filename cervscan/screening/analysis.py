"""What researchers do with one slide's cells, whether it has just been screened or was stored."""

from __future__ import annotations  # so that `inspect` needs no lazily imported name

import html
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Pixels
from cervscan.common.errors import ModelError, SlideError
from cervscan.model.architecture import WINDOW_PX
from cervscan.model.colours import class_colours
from cervscan.model.files import bundled_model, model_digests
from cervscan.model.info import Classes
from cervscan.screening.detections import BOX_COLUMNS, Detections, measurement_names
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


class _Screened(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def area(self) -> int | None: ...
    @property
    def fingerprint(self) -> str | None: ...
    @property
    def size(self) -> tuple[int, int] | None: ...
    @property
    def scale(self) -> Scale | None: ...
    @property
    def status(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def priority(self) -> float | None: ...
    @property
    def counts(self) -> dict[str, int]: ...
    @property
    def model(self) -> Classes | None: ...
    @property
    def model_sha256(self) -> str | None: ...
    @property
    def detections(self) -> Detections: ...
    def ids(self) -> list[str]: ...
    def overview(self) -> Pixels: ...


class Analysis:
    """The methods that `Screening` and `Result` share."""

    def to_pandas(self: _Screened) -> pandas.DataFrame:
        """Return a row for each of `detections`, with the columns of detections.csv."""
        import pandas

        cells, names = self.detections, measurement_names(self.model.classes if self.model else ())
        numbers = np.column_stack([cells.abnormality, cells.scores, cells.boxes_level0]).T
        return pandas.DataFrame(
            {"id": self.ids(), "class": cells.classes.tolist()}
            | dict(zip([*names, *BOX_COLUMNS], numbers, strict=True))
            | {"plane": cells.planes}
        )

    def crops(
        self: _Screened, ids: Iterable[str] | None = None, side_px: int = 128, mpp: float = 0.5
    ) -> dict[str, Pixels]:
        """Return RGB squares about all of `detections` or some of them, by id."""
        chosen, cells = _chosen(self, ids)
        slide, scale = _open(self)
        with slide:
            view = slide.view(scale, mpp)
            middles = geometry.centres(view.from_level0(cells.boxes_level0))
            xs, ys = (middles - side_px / 2).round().astype(int).T
            # Neighbours are read one after another, while their tiles are still decoded.
            crops = {
                k: view.read(int(xs[k]), int(ys[k]), side_px, side_px, int(cells.planes[k]))
                for k in np.lexsort((xs, ys // WINDOW_PX)).tolist()
            }
        return {identity: crops[k] for k, identity in enumerate(chosen)}

    def features(
        self: _Screened, ids: Iterable[str] | None = None, model: str | PathLike[str] | None = None
    ) -> pandas.DataFrame:
        """Return the network's feature vector for each cell, indexed by id. It needs PyTorch.

        `model` is a .safetensors file. It may be left out if the bundled model screened the slide.
        """
        import pandas

        from cervscan.screening.features import cell_features

        chosen, cells = _chosen(self, ids)
        slide, scale = _open(self)
        with slide:
            if model is None and self.model_sha256 not in model_digests(None):
                raise ModelError(
                    f"{self.path}: it was not screened with this release's bundled model. "
                    "Give `model`, the .safetensors file to take the features from."
                )
            vectors = cell_features(
                slide, scale, cells.boxes_level0, Path(model or bundled_model())
            )
        return pandas.DataFrame(vectors, pandas.Index(chosen, name="id"))

    def plot(self: _Screened, axes: Axes | None = None) -> Axes:
        """Draw the slide in small, with a dot for each of `detections`, in level-0 pixels."""
        from matplotlib import pyplot

        (width, height), model, cells = _required(self, self.size), self.model, self.detections
        axes = axes or pyplot.subplots(figsize=(7, 6), layout="constrained")[1]
        axes.imshow(self.overview(), extent=(0, width, height, 0))
        for name, colour in class_colours(_required(self, model)).items():
            if len(middles := geometry.centres(cells.boxes_level0[cells.classes == name])):
                label = f"{name} ({len(middles):,})".replace("$", r"\$")
                axes.scatter(
                    middles[:, 0],
                    middles[:, 1],
                    s=18,
                    color=np.divide(colour, 255),
                    ec="white",
                    label=label,
                )
        if len(cells):
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        title = f"{self.path.name}: {self.status}, priority {self.priority}"
        axes.set_title(title, parse_math=False)
        return axes

    def __repr__(self: _Screened) -> str:
        facts = ", ".join(f"{name} {value}" for name, value in _facts(self).items())
        return f"<{type(self).__name__} of {self.path.name}: {facts}>"

    def _repr_html_(self: _Screened) -> str:
        facts = {"slide": self.path.name} | _facts(self)
        rows = (map(html.escape, row) for row in facts.items())
        return (
            f"<table>{''.join('<tr><th>{}</th><td>{}</td></tr>'.format(*r) for r in rows)}</table>"
        )


def _facts(result: _Screened) -> dict[str, str]:
    facts = {"status": result.status, "priority": result.priority, **result.counts}
    facts |= {"reason": result.reason or None}
    return {name: str(value) for name, value in facts.items() if value is not None}


def _required(result: _Screened, value: Any) -> Any:
    if value is None:
        raise SlideError(f"{result.path}: it was not screened. {result.reason}")
    return value


def _open(result: _Screened) -> tuple[Slide, Scale]:
    scale = _required(result, result.scale)
    return Slide.reopen(result.path, result.area, result.fingerprint, result.size), scale


def _chosen(result: _Screened, ids: Iterable[str] | None) -> tuple[list[str], Detections]:
    """An unknown id is a KeyError."""
    places = {identity: k for k, identity in enumerate(result.ids())}
    chosen = list(places if ids is None else [ids] if isinstance(ids, str) else ids)
    return chosen, result.detections[np.array([places[each] for each in chosen], int)]
