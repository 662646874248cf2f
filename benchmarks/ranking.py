"""Priority on discs of normal validation fields, alone and with one abnormal field among them.

python ranking.py [--model FILE]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from mosaic import cric, lay_out, read_fields, write_mosaic

import cervscan


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    screener, fields = cervscan.Screener(parser.parse_args().model), read_fields(cric("val"))
    normal = [f for f in fields if f.is_normal]
    cases = [(diameter, None) for diameter in (2, 4, 8)]
    cases += [(2, f) for f in sorted(fields, key=lambda f: f.number) if not f.is_normal]
    with tempfile.TemporaryDirectory() as scratch:
        for diameter, extra in cases:
            grid, added = lay_out(len(normal), diameter), "nothing"
            if extra:
                grid[len(grid) // 2, grid.shape[1] // 2] = len(normal)
                counts = Counter(name for name, _, _ in extra.cells if name != "NILM")
                added = f"id {extra.number} {dict(counts)}"
            write_mosaic(slide := Path(scratch, "disc.svs"), [*normal, extra or normal[0]], grid)
            result = screener.detect(slide)
            print(
                f"{diameter} mm, {result.quality.cell_count} cells, "
                f"plus {added}: {result.priority}",
                flush=True,
            )


if __name__ == "__main__":
    main()
