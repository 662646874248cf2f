"""Crops per second of training and fine-tuning, beside Ultralytics' YOLO11n. Run it idle.

    python training.py SCRATCH [--peer-python PYTHON] [--device cuda]

Both take batches of 16 crops of 256 px, augmented, and use every core. The first epoch and
validation are left out of both.
"""

import argparse
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import cv2
from mosaic import cric, read_fields
from score import CLASSES

from cervscan.model.files import bundled_model
from cervscan.training.plan import make_plan
from cervscan.training.run import fit
from cervscan.training.settings import TrainingSettings

SIDE, BATCH, EPOCHS = 256, 16, 2
PEER = f"""
import os, sys, time, torch
from ultralytics import YOLO
model, stamps = YOLO("yolo11n.yaml"), []
model.add_callback("on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
model.add_callback("on_train_batch_end", lambda t: stamps.append((t.epoch, time.perf_counter())))
model.train(data="data.yaml", imgsz={SIDE}, batch={BATCH}, epochs={EPOCHS}, device="cpu", amp=False,
            optimizer="AdamW", pretrained=False, cache="ram", val=False, plots=False,
            close_mosaic=0)
steps = [b - a for (first, a), (second, b) in zip(stamps, stamps[1:]) if first == second > 0]
print({BATCH} * len(steps) / sum(steps))
"""


def ours(output, device, base=None):
    stamps = []
    settings = TrainingSettings(
        (cric("train"),),
        output,
        (cric("val"),),
        base=base,
        epochs=EPOCHS,
        crop_px=SIDE,
        device=device,
    )
    fit(make_plan(settings), lambda progress: stamps.append((progress, time.perf_counter())))
    steps = [
        end - start
        for (_, start), (progress, end) in pairwise(stamps)
        if progress.step > progress.total_steps / EPOCHS and not progress.finished_epoch
    ]
    return BATCH * len(steps) / sum(steps)


def write_crops(folder):
    """Cut the training fields, at 0.5 µm/px, into a YOLO set."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for field in read_fields(cric("train")):
        pixels = cv2.resize(field.pixels[..., ::-1], (688, 510), interpolation=cv2.INTER_AREA)
        for left, top in ((60, 0), (370, 0), (60, 254), (370, 254)):
            name = f"{field.number}-{left}-{top}"
            crop = pixels[top : top + SIDE, left : left + SIDE]
            cv2.imwrite(str(folder / f"images/{name}.png"), crop)
            cells = ((c, (x / 2 - left) / SIDE, (y / 2 - top) / SIDE) for c, x, y in field.cells)
            (folder / f"labels/{name}.txt").write_text(
                "".join(
                    f"{CLASSES.index(c)} {x} {y} {50 / SIDE} {50 / SIDE}\n"
                    for c, x, y in cells
                    if 0 < x < 1 and 0 < y < 1
                )
            )
    (folder / "data.yaml").write_text(f"train: images\nval: val.txt\nnames: {CLASSES}\n")
    (folder / "val.txt").write_text(f"./images/{name}.png\n")  # only the steps are timed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--peer-python", help="the interpreter of the peers' environment")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    rate = ours(args.scratch / "training", args.device)
    print(f"cervscan: {rate:.1f} crops/s", flush=True)
    tuning = ours(args.scratch / "fine-tuning", args.device, bundled_model())
    print(f"cervscan, fine-tuning: {tuning:.1f} crops/s", flush=True)
    if args.peer_python:
        write_crops(folder := args.scratch / "yolo")
        printed = subprocess.check_output([args.peer_python, "-c", PEER], cwd=folder)
        theirs = float(printed.split()[-1])
        print(f"YOLO11n: {theirs:.1f} crops/s ({rate / theirs:.2f}× and {tuning / theirs:.2f}×)")


if __name__ == "__main__":
    main()
