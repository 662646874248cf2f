"""A colour for each class, the same in QuPath, on the pages and on the contact sheet."""

from itertools import cycle

from cervscan.model.info import Classes

Colour = tuple[int, int, int]

_NORMAL = (30, 140, 90)
_BETHESDA = {
    "ASC-US": (176, 137, 0),
    "LSIL": (230, 105, 0),
    "AGC": (0, 130, 165),
    "ASC-H": (205, 50, 150),
    "HSIL": (205, 20, 30),
    "SCC": (105, 30, 160),
}
_OTHERS = (
    (30, 90, 210),
    (140, 85, 45),
    (0, 150, 150),
    (120, 120, 20),
    (95, 95, 120),
    (240, 80, 90),
)


def class_colours(info: Classes) -> dict[str, Colour]:
    """Return RGB by class name."""
    others = cycle(_OTHERS)
    return {
        name: _NORMAL if name in info.normal_classes else _BETHESDA.get(name) or next(others)
        for name in info.classes
    }
