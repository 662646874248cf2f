"""Open images, kept within a memory budget."""

from collections import OrderedDict

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Pixels
from cervscan.datasets.labelled import ANY_PLANE, LabelledImage
from cervscan.slides.slide import Slide
from cervscan.slides.view import View, require_whole

_BUDGET_BYTES = 3 << 29


class OpenViews:
    """Views of labelled images, opened on demand and closed when long unused.

    A view is at `mpp` or, if the image is fine enough, `oversampling` times finer.
    """

    def __init__(self, mpp: float, oversampling: int = 1) -> None:
        self._mpp, self._oversampling = mpp, oversampling
        self._open: OrderedDict[LabelledImage, tuple[Slide, View]] = OrderedDict()
        self._bytes = 0

    def get_oversampling(self, image: LabelledImage) -> int:
        """Return how many pixels of an image's view span one pixel at `mpp`."""
        return self._oversampling if image.scale.x < 0.75 * self._mpp else 1

    def view(self, image: LabelledImage) -> View:
        """Return an image's view."""
        if image not in self._open:
            slide = Slide(image.path)
            self._bytes += slide.reader.resident_bytes
            while self._open and self._bytes > _BUDGET_BYTES:
                self._close_oldest()
            mpp = self._mpp / self.get_oversampling(image)
            self._open[image] = slide, slide.view(image.scale, mpp)
        self._open.move_to_end(image)
        return self._open[image][1]

    def read(self, image: LabelledImage, x: int, y: int, width: int, height: int) -> Pixels:
        """Return a rectangle of an image's view."""
        view = self.view(image)
        pixels = view.read(x, y, width, height)
        if view.plane_count > 1:  # a labelled cell is shown in the plane that its labeller saw
            boxes = view.from_level0(image.boxes).round().astype(int) - (x, y, x, y)
            boxes = geometry.clip(boxes, (width, height))
            shown = (image.planes != ANY_PLANE) & (geometry.sizes(boxes) > 0).all(1)
            for (left, top, right, bottom), plane in zip(
                boxes[shown], image.planes[shown], strict=True
            ):
                part = view.read(x + left, y + top, right - left, bottom - top, plane)
                pixels[top:bottom, left:right] = part
        view.forget()
        require_whole(image.path, view.unread_level0)
        return pixels

    def close(self) -> None:
        """Close every image."""
        while self._open:
            self._close_oldest()

    def _close_oldest(self) -> None:
        slide = self._open.popitem(last=False)[1][0]
        self._bytes -= slide.reader.resident_bytes
        slide.close()
