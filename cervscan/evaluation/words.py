"""An evaluation's figures in words, for its page and for the terminal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cervscan.evaluation.intervals import Figure

WORDS = {
    "AP": "Average precision (AP)",
    "AP50": "Average precision at IoU 0.5 (AP50)",
    "AR": "Average recall (AR)",
    "abnormal_AP50": "AP50 for any abnormal cell",
    "any_cell_AP50": "AP50 for any cell",
    "recall": "Abnormal cells listed, %",
    "false_alarms_per_mm2": "False alarms per mm²",
    "false_alarms_per_1000_normal": "False alarms per 1,000 normal cells",
    "AUC": "Chance that an abnormal slide outranks a negative one (AUC), %",
    **{
        f"sensitivity_in_top_{share}%": f"Abnormal slides in the top {share}% of the worklist, %"
        for share in (25, 50, 75)
    },
    **{
        f"sensitivity_at_{share}%_specificity": f"Sensitivity at {share}% specificity, %"
        for share in (50, 90)
    },
    "slides_with_a_listed_cell": "Abnormal slides with a cell listed, %",
    "false_alarms_per_negative_mm2": "False alarms per mm² of negative slide",
    "confirmed_cells_listed": "Confirmed abnormal cells listed, %",
    "false_alarms_per_mm2_at_equal_recall": "False alarms per mm², at equal recall",
    "false_alarms_per_negative_mm2_at_equal_recall": (
        "False alarms per mm² of negative slide, at equal recall"
    ),
    "replay_recall": "Remembered abnormal cells listed, %",
    "replay_high_grades": "Remembered high-grade cells listed as high grade, %",
    "replay_AUC": "Chance that a remembered abnormal cell outranks a benign one, %",
}


class Table(NamedTuple):
    """Rows of text. The first column names them."""

    title: str
    header: Sequence[str]
    rows: list[list[str]]


def shown(figure: Figure) -> str:
    """Return a figure with its interval."""
    if figure["value"] is None:
        return "–"
    interval = " ({:.1f}–{:.1f})".format(*figure["interval"]) if figure["interval"] else ""
    return f"{figure['value']:.1f}{interval}"


def shown_difference(figure: Figure) -> str:
    """Return a difference with its signs and its interval."""
    if figure["value"] is None:
        return "–"
    interval = " ({:+.1f} to {:+.1f})".format(*figure["interval"]) if figure["interval"] else ""
    return f"{figure['value']:+.1f}{interval}"


def subjects(figures: dict[str, Any]) -> list[str]:
    """Return lines that name the models, the data and the date."""
    models = {"Model": figures}
    if "comparison" in figures:
        models = {"Old model": figures["comparison"], "New model": figures}
    return [
        *(f"{k}: {v['model']} (SHA-256 {v['model_sha256'][:12]})" for k, v in models.items()),
        f"Data: {', '.join(figures['data'])}",
        f"Evaluated {figures['finished'][:16].replace('T', ' ')}",
    ]


def comparison_table(comparison: dict[str, Any]) -> Table:
    """Return the old model's figures beside the new one's."""
    rows = [
        [WORDS[name], shown(row["old"]), shown(row["new"]), shown_difference(row["difference"])]
        for name, row in comparison["figures"].items()
    ]
    return Table("Old and new, on the same data", ["", "Old", "New", "Difference"], rows)


def tables(figures: dict[str, Any]) -> list[Table]:
    """Return all the tables of an evaluation but its confusion matrix."""
    overall = [[WORDS[name], shown(figure)] for name, figure in figures["overall"].items()]
    found = [Table("Overall", ["", ""], overall)]
    if "comparison" in figures:
        found = [comparison_table(figures["comparison"])]
    if "classes" in figures:
        costs = ("recall", "false_alarms_per_mm2", "false_alarms_per_1000_normal")
        rows = [
            [f"{row['wanted']}%", "out of reach", "–", "–", "–"]
            if row["threshold"] is None
            else [f"{row['wanted']}%", f"{row['threshold']:g}", *(shown(row[k]) for k in costs)]
            for row in figures["thresholds"]
        ]
        header = ["To list", "Threshold", *(WORDS[key] for key in costs)]
        found.append(Table("Thresholds, and what they cost", header, rows))
        rows = [
            [name, str(row["cells"]), *(shown(row[key]) for key in ("AP", "AP50", "AR"))]
            for name, row in figures["classes"].items()
        ]
        found.append(Table("By class", ["Class", "Cells", "AP", "AP50", "AR"], rows))
    if "cut_offs" in figures:
        tiers = figures["abnormal_slides"]
        rows = [
            [
                f"{row['cut_off']:g}",
                *(shown(row["sensitivity"][tier]) for tier in tiers),
                *(shown(row["specificity"]), shown(row["to_review"]), str(len(row["missed"]))),
            ]
            for row in figures["cut_offs"]
        ]
        header = [f"Sensitivity, {tier} ({count})" for tier, count in tiers.items()]
        header = ["Cut-off", *header, "Specificity", "Slides to review", "Missed"]
        found.append(Table("Priority cut-offs, in percent", header, rows))
    return found


def missed_slides(figures: dict[str, Any]) -> list[str]:
    """Return a sentence for each cut-off that misses abnormal slides which lower ones do not."""
    sentences, before = [], 0
    for row in figures.get("cut_offs", ()):
        if more := row["missed"][before:]:
            names = (f"{s['slide']} ({s['diagnosis']}, priority {s['priority']})" for s in more)
            also = " also" * bool(before)
            sentences.append(f"A cut-off of {row['cut_off']:g}{also} misses {', '.join(names)}.")
        before = len(row["missed"])
    return sentences
