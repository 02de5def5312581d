"""The feature browser: one page with its data, style and script inside."""

from typing import Any

from sae_jax.config.studies import BrowseConfig
from sae_jax.report.page import TEMPLATES
from sae_jax.report.parts import Results, Table, format_count, format_feature, format_sae

SUMMARY_ROW_COUNT = 5


def build_summary(results: Results) -> list[str]:
    features = results["features"]
    layers = list(dict.fromkeys(format_sae(results, row) for row in features))
    summary = [
        f"The browser shows {format_count(len(features), 'feature')} of layer{'s' * (len(layers) > 1)} "
        f"{', '.join(layers)}, with examples from {results['tokens']:,} held-out tokens."
    ]
    if inactive_count := sum(not row["rate"] for row in features):
        summary.append(f"On those tokens, {inactive_count:,} of them never fired.")
    return summary


def build_tables(results: Results) -> list[Table]:
    rows = [
        [format_sae(results, row), format_feature(row), f"{row['rate']:.2%}", f"{row['maximum']:.3g}"]
        for row in results["features"][:SUMMARY_ROW_COUNT]
    ]
    header = ["layer", "feature", "firing rate", "maximum activation"]
    return [Table("The first features in the browser", header, rows)]


def render_browser(
    config: BrowseConfig,
    results: Results,
    details: list[dict[str, Any]],
    languages: list[str],
    sae_fingerprints: list[str],
) -> str:
    """`details` has the page's additional fields for each of `results["features"]`.

    User labels are stored under `sae_fingerprints`, so all pages of the same SAEs share them.
    """
    features = [
        {**row, **fields, "site": format_sae(results, row)}
        for row, fields in zip(results["features"], details, strict=True)
    ]
    layers = dict.fromkeys(feature["site"] for feature in features)
    data = {"features": features, "languages": languages, "store": f"sae-jax {' '.join(sae_fingerprints)}"}
    return TEMPLATES.get_template("browse.html").render(
        model=config.model.name, summary=build_summary(results), layers=layers, data=data
    )
