"""Mining rounds: with diagnosed slides, each part of a run begins by scanning them again."""

from collections.abc import Callable

from cervscan.common.errors import TrainingError
from cervscan.datasets.diagnoses import left_out_note
from cervscan.engines.engine import Engine
from cervscan.training.contact_sheet import write_contact_sheet
from cervscan.training.data.sampling import CropSampler
from cervscan.training.folder import MINED_SHEET_FILE
from cervscan.training.mining import MINED_FOLDER, ROUNDS, Miner
from cervscan.training.parallel import Process
from cervscan.training.plan import Plan
from cervscan.training.progress import TrainingProgress


class Rounds:
    """The rounds of one network. `subdirectory` separates its caches from another network's."""

    def __init__(
        self,
        plan: Plan,
        process: Process,
        progress: Callable[[TrainingProgress], None],
        subdirectory: str = "",
    ) -> None:
        self._plan, self._process, self._progress = plan, process, progress
        directory = plan.settings.output / MINED_FOLDER / plan.identities[0][:12] / subdirectory
        self._miner = Miner(plan.train, plan.info, directory)

    def divide_steps(self, total_steps: int) -> list[int]:
        """Return the step at which each round ends."""
        count = ROUNDS if self._plan.info.provenance.diagnosed_slides else 1
        return [total_steps * (index + 1) // count for index in range(count)]

    def begin(self, round_: int, load_engine: Callable[[], Engine] | None) -> CropSampler:
        """Mine with a model, if there is one, and return the round's sampler."""
        plan, is_first = self._plan, self._process.rank == 0
        if is_first and load_engine:
            self._miner.scan(round_, load_engine, self._report_mining)
        self._process.wait_for_the_others()
        if round_ == 0 and plan.base and (outliers := self._miner.exclude_outliers()) and is_first:
            warning = left_out_note(
                "negative slides with far more abnormal-looking cells than the others "
                "(check their diagnoses)",
                [image.path.name for image in outliers],
            )
            self._progress(TrainingProgress(1, 1, stage="Mining", warning=warning))
        mined = self._miner.mined(round_)
        if is_first and plan.info.provenance.diagnosed_slides:
            sheet = plan.settings.output / MINED_SHEET_FILE
            write_contact_sheet(sheet, mined.model_labelled, plan.info)
        has_labels = any(image.classes or image.exhaustive_um2 for image in plan.train)
        if not has_labels:
            raise TrainingError(
                f"{plan.settings.data[0]}: without negative slides, the abnormal cells on these "
                "slides cannot be told from false alarms. Add negative slides, or label some cells."
            )
        styles = plan.replay.styles if plan.replay else ()
        return CropSampler(
            mined.images, plan.info, plan.settings.crop_px, mined.false_alarms, styles
        )

    def _report_mining(self, done: int, total: int) -> None:
        self._progress(TrainingProgress(done, total, stage="Mining"))
