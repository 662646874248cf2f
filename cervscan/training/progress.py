"""What a run reports while it works."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingProgress:
    """Where a run stands. `finished_epoch` is a row of metrics.csv, or a teacher's metrics."""

    step: int
    total_steps: int
    loss: float | None = None
    finished_epoch: dict[str, float] | None = None
    stage: str = "Training"
    warning: str | None = None
