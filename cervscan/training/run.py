"""A training run, from a plan to a model file."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from cervscan.common.errors import TrainingError
from cervscan.engines.engine import Engine
from cervscan.engines.torch_engine import torch_engine
from cervscan.export.calibration import activation_ranges, unite_ranges
from cervscan.model.info import ModelInfo
from cervscan.model.weights import save_model
from cervscan.training import distillation
from cervscan.training.assemble import build_student_trainer
from cervscan.training.checkpoint import CHECKPOINT_FILE, RunState, require_same_run
from cervscan.training.curves import write_curves
from cervscan.training.data.loader import batches
from cervscan.training.finishing import Trained, finish, starting_engine
from cervscan.training.folder import MODEL_FILE, record_data
from cervscan.training.objective import Losses
from cervscan.training.parallel import Process, join_processes
from cervscan.training.plan import Plan
from cervscan.training.progress import TrainingProgress
from cervscan.training.replay_recording import extend_memory
from cervscan.training.replay_scoring import calibrate_threshold
from cervscan.training.rounds import Rounds
from cervscan.training.validation import validate

_VALIDATIONS = 10
_CALIBRATION_BATCHES = 16
_CHECKPOINT_SECONDS = 30


def train(plan: Plan, progress: Callable[[TrainingProgress], None]) -> Trained | None:
    """Train, export the model and compare it. Only the first process returns anything."""
    info = fit(plan, progress)

    def report(stage: str, done: int, total: int) -> None:
        progress(TrainingProgress(done, total, stage=stage))

    return finish(plan, info, report) if info else None


def fit(plan: Plan, progress: Callable[[TrainingProgress], None]) -> ModelInfo | None:
    """Train, and write the model. Only the first process returns anything."""
    with join_processes(plan.settings.device) as process:
        if plan.settings.batch_size < process.count:
            raise TrainingError(f"--batch-size must be at least {process.count}, one per process.")
        return _Run(plan, process, progress).complete()


class _Run:
    """With diagnosed slides, the steps are divided into rounds that each begin with mining."""

    def __init__(
        self, plan: Plan, process: Process, progress: Callable[[TrainingProgress], None]
    ) -> None:
        self._plan, self._process, self._progress = plan, process, progress
        settings = plan.settings
        self._checkpoint = settings.output / CHECKPOINT_FILE
        resumes = settings.resume and self._checkpoint.exists()
        if resumes:
            require_same_run(self._checkpoint, plan.identities)
        elif process.rank == 0:
            record_data(plan)
        teacher = _fit_teacher(plan, process, progress) if settings.dinov2 else None
        self._rounds = Rounds(plan, process, progress)
        self._sampler = self._rounds.begin(0, _choose_first_engine(plan, process, teacher))
        self._epoch_steps = math.ceil(self._sampler.crops_per_epoch() / settings.batch_size)
        self._total = self._epoch_steps * settings.epochs
        self._trainer, self._ema = build_student_trainer(plan, process, self._total, teacher)
        networks = nn.ModuleDict({"network": self._trainer.network, "averaged": self._trainer.ema})
        self._state = RunState(
            plan.identities,
            plan.info.architecture.vertex_stride,
            networks,
            self._trainer.optimizers,
        )
        if resumes:
            self._state.restore(self._checkpoint)
        self._losses: list[list[float]] = []
        self._saved_at = self._plotted_at = time.monotonic()
        self._validated: tuple[ModelInfo, dict[str, float]] | None = None

    def complete(self) -> ModelInfo | None:
        plan, process, state = self._plan, self._process, self._state
        size, seed = plan.settings.batch_size, plan.settings.seed
        for round_, end in enumerate(self._rounds.divide_steps(self._total)):
            if round_ and (state.step < end or end == self._total):
                engine = partial(torch_engine, self._ema, plan.info, str(process.device))
                self._sampler = self._rounds.begin(round_, engine)
            with closing(self._sampler):
                steps = range(state.step, end)
                for windows, targets in batches(self._sampler, steps, size, seed, process):
                    inputs: tuple[torch.Tensor, ...] = (windows,)
                    if plan.replay:
                        seeds = [(seed, state.step, k) for k in process.select_indices(size)]
                        overlay, targets = plan.replay.paste_patches(
                            targets, len(windows[0]), seeds
                        )
                        inputs += (overlay,)
                    self._losses.append(self._trainer.step(state.step, inputs, targets))
                    state.step += 1
                    if process.rank == 0:
                        self._after_step(save=state.step == end)
        return None if process.rank else self._write_model()

    def _validate(self, is_last: bool) -> tuple[ModelInfo, dict[str, float]]:
        plan = self._plan
        if is_last and plan.replay and plan.base:
            threshold = calibrate_threshold(plan.replay, plan.base, self._ema, plan.info)
            plan = replace(plan, info=replace(plan.info, threshold=threshold))
        return validate(self._ema, plan, self._process.device, is_last)

    def _write_model(self) -> ModelInfo:
        plan = self._plan
        info, figures = self._validated or self._validate(is_last=True)
        steps = range(self._total, self._total + _CALIBRATION_BATCHES)
        with closing(self._sampler):
            process = replace(self._process, count=1)
            sample = batches(self._sampler, steps, 8, plan.settings.seed, process)
            ranges = activation_ranges(self._ema, (windows for windows, _ in sample))
            chunks = extend_memory(plan, self._ema, self._sampler)
        if plan.replay and plan.base:  # the run's crops may show no abnormal cell
            ranges = unite_ranges(ranges, plan.base[1].activation_ranges)
        if plan.base and (rate := plan.base[1].false_alarms_per_mm2) is not None:
            figures = {"false_alarms_per_mm2": rate} | figures  # if no negative slide was held out
        provenance = replace(info.provenance, validation=figures)
        info = replace(info, provenance=provenance, activation_ranges=ranges)
        save_model(plan.settings.output / MODEL_FILE, self._ema, info, chunks)
        return info

    def _after_step(self, save: bool) -> None:
        """Record an epoch that has ended, validate now and then, and save a checkpoint."""
        state, settings, losses = self._state, self._plan.settings, self._losses
        epoch, remainder = divmod(state.step, self._epoch_steps)
        row, validates = None, False
        if not remainder:
            means = np.mean(losses[-self._epoch_steps :], 0).tolist()
            row = {"epoch": float(epoch)} | dict(zip(Losses._fields, means, strict=True))
            if (
                validates := (settings.epochs - epoch) % math.ceil(settings.epochs / _VALIDATIONS)
                == 0
            ):
                is_last = state.step == self._total
                validated = self._validate(is_last)
                self._validated = validated if is_last else None
                row |= validated[1]
            state.history.append(row)
        waited = time.monotonic() - self._saved_at
        if save or validates or waited > _CHECKPOINT_SECONDS or (row and epoch == 1):
            state.save(self._checkpoint)
            is_due = time.monotonic() - self._plotted_at > _CHECKPOINT_SECONDS
            plots = validates and (is_due or state.step == self._total)
            write_curves(settings.output, state.history, plots)
            self._plotted_at = time.monotonic() if plots else self._plotted_at
            self._saved_at = time.monotonic()
        loss = float(np.mean(losses[-20:], 0).sum())
        self._progress(TrainingProgress(state.step, self._total, loss, row))


def _choose_first_engine(
    plan: Plan, process: Process, teacher: distillation.Teacher | None = None
) -> Callable[[], Engine] | None:
    """Return a loader of the model that mines round 0, or None if no trained model exists yet."""
    if plan.base:
        return partial(starting_engine, plan, str(process.device))
    if network := teacher or next((detector for detector, _ in plan.teachers), None):
        return partial(torch_engine, network, plan.info, str(process.device))
    return None


def _fit_teacher(
    plan: Plan, process: Process, progress: Callable[[TrainingProgress], None]
) -> distillation.Teacher:
    """Fine-tune the plan's DINOv2 on crops of its own, in mining rounds of its own."""
    settings, size = plan.settings, max(distillation.BATCH_SIZE, process.count)
    assert settings.dinov2
    rounds = Rounds(plan, process, progress, "teacher")
    sampler = rounds.begin(0, _choose_first_engine(plan, process))
    total = math.ceil(sampler.crops_per_epoch() * min(distillation.EPOCHS, settings.epochs) / size)
    torch.manual_seed(settings.seed)
    trainer = distillation.teacher_trainer(
        distillation.Teacher(settings.dinov2, len(plan.info.classes)),
        torch.from_numpy(plan.info.is_normal).to(process.device),
        process,
        total,
    )
    fitted, step = trainer.ema, 0
    assert isinstance(fitted, distillation.Teacher)
    for round_, end in enumerate(rounds.divide_steps(total)):
        if round_:
            engine = partial(torch_engine, fitted, plan.info, str(process.device))
            sampler = rounds.begin(round_, engine)
        with closing(sampler):
            for windows, targets in batches(
                sampler, range(step, end), size, settings.seed + 1, process
            ):
                loss, step = sum(trainer.step(step, (windows,), targets)), step + 1
                if not process.rank:
                    progress(TrainingProgress(step, total, loss, stage="Teacher"))
    if not process.rank:
        metrics = validate(fitted, plan, process.device, is_last=False)[1]
        progress(TrainingProgress(total, total, None, metrics, "Teacher"))
    if process.device.type == "cuda":
        fitted.encoder.half()
        fitted.heads.half()
    return fitted
