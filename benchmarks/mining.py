"""What mining picks on a whole slide that has only a few abnormal cells.

    python mining.py SCRATCH [--model FILE] [--diameter-mm X]

The slides are mosaics of CRIC's validation fields: two negative discs of its normal fields, and a
disc of the same with one abnormal field, for each of several such fields.
"""

import argparse
import resource
import time
from pathlib import Path

import lbc
import numpy as np
from mosaic import cric, lay_out, read_fields, write_mosaic

from cervscan.engines.select import load_engine
from cervscan.model.files import bundled_model
from cervscan.training.mining import Miner
from cervscan.training.plan import make_plan
from cervscan.training.settings import TrainingSettings

ABNORMAL_SLIDES, NEAR_PX = 3, 16


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", type=Path, default=bundled_model())
    parser.add_argument("--diameter-mm", type=float, default=12)
    args = parser.parse_args()
    (folder := args.scratch / "mining").mkdir(parents=True)
    fields, table = read_fields(cric("val")), ["slide,label"]
    normal = [each for each in fields if each.is_normal]
    counts = [sum(name != "NILM" for name, _, _ in each.cells) for each in fields]
    extras = [fields[k] for k in np.argsort(np.abs(np.subtract(counts, 10)))[:ABNORMAL_SLIDES]]
    for seed, extra in enumerate([*extras, None, None]):
        grid = lay_out(len(normal), args.diameter_mm, seed)
        grid[len(grid) // 2, grid.shape[1] // 2] = len(normal)
        write_mosaic(folder / f"{seed}.svs", [*normal, extra or normal[0]], grid)
        table.append(f"{seed},{'abnormal' if extra else 'NILM'}")
    (labels := folder / "labels.csv").write_text("\n".join(table))
    plan = make_plan(TrainingSettings((folder,), folder, slide_labels=labels, base=args.model))
    miner, engine = (
        Miner([*plan.train, *plan.val], plan.info, folder / "mined"),
        load_engine(args.model),
    )
    for round_ in (0, 1):
        started = time.perf_counter()
        miner.scan(round_, lambda: engine, lambda done, total: None)
        print(f"Round {round_ + 1}: {time.perf_counter() - started:.0f} s")
    for image in miner.mined(1).model_labelled:
        cells = lbc.read_rows(image.path.with_suffix(".truth.csv"))
        abnormal = np.array([(c["x"], c["y"]) for c in cells if c["class"] != "NILM"], float)
        distances = np.linalg.norm(
            image.boxes.reshape(-1, 2, 2).mean(1)[:, None] - abnormal, axis=2
        )
        print(
            f"{len(abnormal)} abnormal cells among {len(cells):,}: {len(image.boxes)} picked, "
            f"{(distances < NEAR_PX).any(1).sum()} of them right"
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")


if __name__ == "__main__":
    main()
