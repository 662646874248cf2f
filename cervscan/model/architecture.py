"""The network's dimensions, readable without PyTorch."""

from dataclasses import dataclass

WINDOW_PX = 640
STRIDES = (8, 16, 32)


@dataclass(frozen=True)
class Architecture:
    """Widths and switches of a detector. The bundled model is `tiny`."""

    backbone_widths: tuple[int, ...] = (16, 32, 64, 96, 128)  # B1-B5
    backbone_depths: tuple[int, ...] = (1, 1, 2, 1)  # bottlenecks in B2-B5
    neck_widths: tuple[int, ...] = (32, 96, 64)  # N1-N3
    vertex_width: int = 32
    vertex_stride: int = 32  # 16 or 32 px: 1,600 or 400 vertices a window
    hyperedge_radius: float = 5.0  # the paper's λ
    mlf_snet: bool = True
    clffs_hc: bool = True
    stem_px: int = 2  # 2, or 4 for a faster network whose B1 is at stride 4, like its B2
    first_deformable: int = 4  # MLF-SNet deforms from this level up to B5


SIZES = {
    "tiny": Architecture(
        (32, 16, 64, 64, 64), (0, 0, 1, 1), (32, 64, 32), stem_px=4, first_deformable=5
    ),
    "small": Architecture(),
    "medium": Architecture((32, 64, 128, 192, 256), (1, 2, 3, 2), (96, 192, 128), 64, 16, 7.0),
    "large": Architecture((48, 96, 192, 384, 512), (2, 3, 4, 2), (192, 384, 256), 128, 16, 10.0),
}
