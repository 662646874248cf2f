"""`cervscan train`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from cervscan.cli import options
from cervscan.common.errors import TrainingError
from cervscan.model.architecture import SIZES
from cervscan.training.settings import SCRATCH_RATE, TrainingSettings

if TYPE_CHECKING:
    from rich.console import Console

    from cervscan.training.plan import Plan
    from cervscan.training.progress import TrainingProgress


def _names(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, (value or "").split(","))))


def _merges(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, tuple[str, ...]]:
    merged = {}
    for value in values:
        name, _, members = value.partition("=")
        merged[name.strip()] = _names(context, parameter, members)
        if not (name.strip() and merged[name.strip()]):
            raise click.BadParameter(f"{value!r} is not like 'High grade=ASC-H,HSIL,SCC'.")
    return merged


@click.command(
    short_help="Teach the model from reviews, diagnoses or annotations.",
    epilog=options.examples(
        "cervscan train results -o run",
        "cervscan train /scans --slide-labels diagnoses.csv -o run",
        "cervscan train annotated/ -o run --dry-run",
    ),
)
@click.argument("data", nargs=-1, required=True, type=options.PATH)
@click.option(
    "-o", "--output", required=True, type=options.PATH, metavar="DIR", help="Where the model goes."
)
@click.option(
    "--val",
    multiple=True,
    type=options.PATH,
    metavar="DATA",
    help="Validation data. [default: a fifth of DATA]",
)
@click.option(
    "--slide-labels",
    type=options.PATH,
    metavar="FILE.csv",
    help="A table of slides and their diagnoses. Those slides need no annotations.",
)
@options.mpp
@click.option(
    "--from",
    "start",
    metavar="MODEL|scratch",
    help="What to start from. [default: the bundled model]",
)
@click.option(
    "--teacher",
    "teachers",
    multiple=True,
    type=options.PATH,
    metavar="MODEL",
    help="A trained model to learn from, besides the labels. Several are averaged.",
)
@click.option(
    "--dinov2",
    type=options.PATH,
    metavar="DIR",
    help="A DINOv2 model to fine-tune first, and then learn from. For GPUs.",
)
@click.option(
    "--epochs",
    type=click.IntRange(1),
    metavar="N",
    help="[default: 40]",
)
@click.option("--resume", is_flag=True, help="Carry on from DIR's checkpoint.")
@click.option(
    "--classes", callback=_names, metavar="A,B,...", help="Train only these, least severe first."
)
@click.option(
    "--merge",
    "merged",
    multiple=True,
    callback=_merges,
    metavar="NAME=A,B",
    help="Train some classes as one.",
)
@click.option(
    "--normal", callback=_names, metavar="A,B,...", help="Classes that are normal, besides NILM."
)
@click.option(
    "--size", type=click.Choice(list(SIZES)), help="The network's size. Implies --from scratch."
)
@click.option(
    "--without",
    multiple=True,
    type=click.Choice(["mlf-snet", "clffs-hc"]),
    help="Leave a module out. Implies --from scratch.",
)
@click.option(
    "--model-mpp",
    type=options.Number(0.1, 1),
    metavar="X",
    help="The scale that the model works at. [default: 0.5]",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    metavar="N",
    help="Crops per step, over all processes. [default: 16]",
)
@click.option(
    "--crop",
    "crop_px",
    type=click.Choice(range(128, 641, 64)),
    metavar="PX",
    help="A crop's side, a multiple of 64. [default: 256]",
)
@click.option(
    "--learning-rate",
    type=options.Number(0, min_open=True),
    metavar="X",
    help=f"[default: 0.001, or {SCRATCH_RATE} from scratch]",
)
@click.option(
    "--seed", type=click.IntRange(0), metavar="N", help="For the split and all else. [default: 0]"
)
@click.option("--dry-run", is_flag=True, help="Show what was found, draw the labels, and stop.")
@options.device
@options.add_pipeline_options
def train(
    start: str | None, size: str | None, without: tuple[str, ...], dry_run: bool, **given: Any
) -> None:
    """Train a model, and say whether it is better than the one it started from.

    DATA is a results folder that has been reviewed, the slides of --slide-labels, slides with
    QuPath or ASAP annotations, or a YOLO, COCO, Pascal VOC, LabelMe, CVAT, CRIC or Tianchi set.
    """
    from cervscan.cli.display import make_console
    from cervscan.training.folder import record_data, run_folder
    from cervscan.training.parallel import is_first_process
    from cervscan.training.plan import make_plan

    try:
        settings = TrainingSettings.with_defaults(start, size, without, **given)
    except TrainingError as error:
        raise click.UsageError(str(error)) from error
    with run_folder(settings) as may_write:
        plan, console = make_plan(settings), make_console()
        if is_first_process():
            _describe(plan, console)
        if dry_run and may_write:
            record_data(plan)
        elif not dry_run:
            _train(plan, console)


def _train(plan: Plan, console: Console) -> None:
    from cervscan.cli.display import Bars
    from cervscan.cli.evaluation_display import print_evaluation
    from cervscan.evaluation.comparison import UNCLEAR
    from cervscan.training import run
    from cervscan.training.folder import MINED_SHEET_FILE

    settings = plan.settings
    with Bars() as bars:

        def show(progress: TrainingProgress) -> None:
            bars.update(
                progress.stage,
                progress.stage + ("" if progress.loss is None else f", loss {progress.loss:.3f}"),
                progress.step,
                progress.total_steps,
            )
            if progress.warning:
                bars.console.print(progress.warning)
            if (row := progress.finished_epoch) and "AP50" in row:
                figures = "  ".join(
                    f"{name} {value:.1f}" for name, value in row.items() if "AP" in name
                )
                epoch = "epoch" in row and f"Epoch {row['epoch']:.0f} of {settings.epochs}"
                bars.console.print(f"{epoch or progress.stage}: {figures}")

        trained = run.train(plan, show)
    if not trained:
        return
    info = trained.info
    recall = (info.provenance.validation or {}).get("recall")
    finds = f", which finds {recall:.0f}% of the abnormal validation cells" if recall else ""
    console.print(f"Validated on {info.validated_on}.\nThreshold {info.threshold:g}{finds}.")
    if trained.evaluation:
        print_evaluation(trained.evaluation, console, is_brief=True)
        console.print(f"Open {settings.output / 'evaluation.html'}")
    elif settings.base:
        console.print(
            f"The new model against the old: {UNCLEAR}. Nothing could be held out. That takes two "
            "negative slides, five abnormal ones, or two slides with a fully labelled area."
        )
    if info.provenance.diagnosed_slides:
        console.print(f"Check the model-labelled cells: {settings.output / MINED_SHEET_FILE}")
    console.print(f"Wrote {trained.model}, for `cervscan detect --model`, and its fast ONNX copy.")


def _describe(plan: Plan, console: Console) -> None:
    from cervscan.cli.datasets import describe_datasets
    from cervscan.cli.display import table
    from cervscan.training.folder import SHEET_FILE

    describe_datasets(plan.datasets, plan.dropped, console)
    for note in plan.notes:
        console.print(note)
    sides = [
        Counter(name for image in side for name in image.classes) for side in (plan.train, plan.val)
    ]
    rows: list[list[object]] = [
        [
            f"{name} (normal)" if name in plan.info.normal_classes else name,
            *(side[name] for side in sides),
        ]
        for name in plan.info.classes
    ]
    rows.append(["images", len(plan.train), len(plan.val)])
    console.print(table(["Kept", "training", "validation"], rows))
    for diagnosis, count in (plan.info.provenance.diagnosed_slides or {}).items():
        console.print(f"Diagnosed {diagnosis}: {count} training slides.")
    if plan.val_seen_by_base:
        console.print(
            f"The starting model or a teacher was trained on {plan.val_seen_by_base} validation "
            "images, so their figures will flatter. Give other --val data, or use --from scratch."
        )
    if sides[0]:
        sheet = plan.settings.output / SHEET_FILE
        console.print(f"Check that the labels sit on their cells: {sheet}")
