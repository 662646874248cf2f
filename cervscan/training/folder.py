"""A run's folder, in which nothing that a person or another run made is overwritten."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from cervscan.common.errors import TrainingError
from cervscan.common.files import mark_as_ours, marked_as_ours, write_atomically
from cervscan.model.files import export_path
from cervscan.training.checkpoint import CHECKPOINT_FILE, START_FILE
from cervscan.training.contact_sheet import write_contact_sheet
from cervscan.training.curves import CURVES_FILE, METRICS_FILE
from cervscan.training.parallel import is_first_process
from cervscan.training.plan import Plan
from cervscan.training.settings import TrainingSettings

MODEL_FILE = "model.safetensors"
SHEET_FILE = "labels.jpg"
MINED_SHEET_FILE = "model-labelled.jpg"
_SPLIT_FILE = "split.json"
_LOCK = ".cervscan-run"
_RECORDS = (SHEET_FILE, MINED_SHEET_FILE, _SPLIT_FILE, START_FILE)  # written before any checkpoint


@contextmanager
def run_folder(settings: TrainingSettings) -> Iterator[bool]:
    """Hold a run's folder for this run alone. Yields whether a dry run may write in it."""
    if not is_first_process():
        yield False
        return
    output = settings.output
    output.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(output / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise TrainingError(
            f"{output}: another run is using it. Train into a new folder."
        ) from error
    with held:
        has_run = (output / CHECKPOINT_FILE).exists()
        if has_run and not settings.resume:
            raise TrainingError(
                f"{output}: it holds an earlier run. Add --resume, or use a new folder."
            )
        if not has_run:
            ours = marked_as_ours(output)
            exported = export_path(output / MODEL_FILE, "int8").name
            for name in (MODEL_FILE, exported, METRICS_FILE, CURVES_FILE, *_RECORDS):
                if (output / name).exists() and not (name in _RECORDS and name in ours):
                    raise TrainingError(
                        f"{output / name}: training would replace it. Train into a new folder."
                    )
        yield not has_run


def record_data(plan: Plan) -> None:
    """Write the split, the contact sheet, and the model that the run starts from."""
    output = plan.settings.output
    output.mkdir(parents=True, exist_ok=True)
    mark_as_ours(output, *_RECORDS, CURVES_FILE)
    if plan.settings.base:
        write_atomically(output / START_FILE, plan.settings.base.read_bytes())
    sides = {
        side: [
            {"path": str(i.path), "group": i.group, "fingerprint": i.fingerprint} for i in images
        ]
        for side, images in (("train", plan.train), ("val", plan.val))
    }
    split = {"format_version": 1, "seed": plan.settings.seed, **sides}
    write_atomically(output / _SPLIT_FILE, json.dumps(split, indent=1))
    write_contact_sheet(output / SHEET_FILE, plan.train, plan.info)
