"""A judge's calibration, for the commands that use one."""

from sae_jax.report.parts import Results, Table, format_interval, format_value

GLOSSARY = {
    "AUC": "How often the judge scores a positive row above a negative one. 0.5 is chance.",
    "length alone": "The AUC of the responses' length, which the judge must exceed.",
    "agreement": "How often a score above 3 matches a positive label.",
    "κ": "Cohen's kappa: that agreement, corrected for chance. 0 is chance, and 1 is perfect.",
}


def build_failure_tables(calibration: Results | None) -> list[Table]:
    """Return a warning table for the top of a report if calibration is missing or failed."""
    if calibration is None:
        return [
            Table(
                "THE JUDGE IS NOT CALIBRATED",
                [],
                [],
                ["Set judge.labelled to learn whether its scores mean anything."],
            )
        ]
    notes = [f"It failed because {calibration['failure']}. Every verdict below is therefore inconclusive."]
    return [Table("THE JUDGE FAILED ITS CALIBRATION", [], [], notes)] * bool(calibration["failure"])


def build_calibration_table(calibration: Results) -> Table:
    metric_cells = [format_value(calibration[key], ".3f") for key in ("length_auc", "agreement", "kappa")]
    row = [
        format_value(calibration["auc"], ".3f"),
        format_interval(calibration["interval"]),
        *metric_cells,
        f"{calibration['missing']} of {calibration['rows']}",
    ]
    notes = []
    if wordings := calibration.get("wordings"):
        notes = [
            f"AUC under three wordings, on {wordings['rows']} rows: "
            f"{', '.join(format_value(auc, '.3f') for auc in wordings['aucs'])}."
        ]
    return Table(
        "The judge against labelled rows",
        ["AUC", "95% interval", "length alone", "agreement", "κ", "missing"],
        [row],
        notes,
    )
