"""Builds the bundled model: python -m cervscan.models.recipe DATA --start FILE -o DIR

It fine-tunes every layer of FILE, which has no replay memory, calibrates the grades, sets the
threshold, and writes the three files of models/ into DIR. README.md describes DATA and FILE.
An interrupted run resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas
from cervscan.models.calibration import calibrate_grades, choose_threshold
from cervscan.models.sources import write_nuclei_source, write_synthetic_source

from cervscan.datasets.diagnoses import read_diagnoses
from cervscan.datasets.load import load_dataset
from cervscan.datasets.recognise import slides_of
from cervscan.engines.select import load_engine
from cervscan.engines.torch_engine import torch_engine
from cervscan.export.to_onnx import export
from cervscan.model.files import bundled_model, export_path
from cervscan.model.weights import load_model, load_replay_chunks, save_model
from cervscan.training.folder import MODEL_FILE, run_folder
from cervscan.training.plan import make_plan
from cervscan.training.progress import TrainingProgress
from cervscan.training.run import fit
from cervscan.training.settings import TrainingSettings

_STAGES = ((50, 0.003), (10, 0.0012))  # epochs and learning rate
_UNSEEN_STAGES = ((12, 0.002),)


def parse_arguments() -> argparse.Namespace:
    """Return the command's arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--start", type=Path, required=True)
    parser.add_argument(
        "--without-wsi", action="store_true", help="leave the whole slide out, as an unseen lab"
    )
    return parser.parse_args()


def print_progress(progress: TrainingProgress) -> None:
    """Print each validation."""
    if (row := progress.finished_epoch) and "AP50" in row:
        print(progress.stage, {name: round(value, 3) for name, value in row.items()}, flush=True)


def train_model(arguments: argparse.Namespace, slide_sets: list[Path]) -> Path:
    """Run each stage that is not done, on every source. Returns the model file."""
    data, output, start = arguments.data, arguments.output, arguments.start
    nuclei = write_nuclei_source(data / "lbc", output / "nuclei")
    smears = write_synthetic_source(output / "synthetic")
    tables = (pandas.read_csv(path / "train/diagnoses.csv") for path in slide_sets)
    pandas.concat(tables)[["slide", "label"]].to_csv(output / "diagnoses.csv", index=False)
    for index, (epochs, rate) in enumerate(_UNSEEN_STAGES if arguments.without_wsi else _STAGES, 1):
        settings = TrainingSettings(
            data=(data / "cric/train", nuclei, smears, *(path / "train" for path in slide_sets)),
            output=output / f"stage-{index}",
            val=(data / "cric/val",),
            slide_labels=output / "diagnoses.csv",
            base=start,
            epochs=epochs,
            learning_rate=rate,
            resume=True,
        )
        if not (model := settings.output / MODEL_FILE).exists():
            with run_folder(settings):
                fit(make_plan(settings), print_progress)
        # Without its replay memory, every layer of a model is trained.
        save_model(start := settings.output / "weights.safetensors", *load_model(model))
    return Path(model)


def write_bundle(trained: Path, data: Path, slide_sets: list[Path], output_directory: Path) -> None:
    """Calibrate a trained model, and write its weights and both exports."""
    (network, info), chunks = load_model(trained), load_replay_chunks(trained)
    engine = torch_engine(network, info, "cpu")
    calibrate_grades(network, engine, load_dataset(data / "cric/train").images)
    save_model(weights := output_directory / bundled_model().name, network, info, chunks)
    export(weights, quantized := export_path(weights, "int8"), "int8")

    negative = []
    for directory in (path / "val" for path in slide_sets):
        diagnoses = read_diagnoses(directory / "diagnoses.csv", slides_of(directory))
        negative += [i for i in load_dataset(directory, table=diagnoses).images if i.is_negative]
    labelled = load_dataset(data / "cric/val").images
    info = choose_threshold(load_engine(quantized, device="cpu"), labelled, negative)
    save_model(weights, network, replace(info, precision="float"), chunks)
    for precision in ("int8", "half"):
        export(weights, export_path(weights, precision), precision)
    print(info.provenance.validation)


def main() -> None:
    """Run every stage."""
    arguments = parse_arguments()
    slide_sets = [arguments.data / name for name in ("lbc", "wsi")[: 2 - arguments.without_wsi]]
    write_bundle(train_model(arguments, slide_sets), arguments.data, slide_sets, arguments.output)


if __name__ == "__main__":
    main()
