"""Generations by dose, from `steer`."""

import collections
import difflib
import itertools
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sae_jax.report.parts import (
    PRIMARY_COLOUR,
    REFERENCE_COLOUR,
    Figure,
    Results,
    Table,
    draw_figure,
    format_count,
    format_feature,
    quote_text,
    truncate_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUMMARY_PROMPT_COUNT = 3
MAX_QUOTE_LENGTH = 40
GLOSSARY = {"dose": "A multiple of the feature's largest held-out activation. Dose 0 is the unedited model."}


class _Comparison(NamedTuple):
    similarity: float
    """difflib's ratio of matching characters, which is 1 for equal texts."""
    prompt: str
    steered: str
    unedited: str


def build_summary(results: Results) -> list[str]:
    """Describe the smallest dose that changes the most continuations, by the median changed one."""
    comparisons = _compare_by_dose(results)
    changed_counts = {dose: sum(row.similarity < 1 for row in rows) for dose, rows in comparisons.items()}
    dose = max(sorted(changed_counts, key=abs), key=changed_counts.__getitem__)
    edit = f"Adding feature {format_feature(results)} of layer {results['layer']}"
    total = format_count(len(comparisons[dose]), "continuation")
    if not changed_counts[dose]:
        return [f"{edit} changes 0 of {total}, at any dose up to {max(comparisons, key=abs):g}."]
    return [
        f"{edit} at dose {dose:g} changes {changed_counts[dose]} of {total}, in a run without controls.",
        _describe_divergence(sorted(comparisons[dose])[changed_counts[dose] // 2]),
    ]


def build_tables(results: Results) -> list[Table]:
    by_prompt = itertools.groupby(results["generations"], lambda row: row["prompt"])
    tables = [
        Table(
            f"Prompt {quote_text(prompt)}",
            ["dose", "continuation"],
            [[f"{row['dose']:g}", quote_text(row["text"])] for row in rows],
            detail=index >= SUMMARY_PROMPT_COUNT,
        )
        for index, (prompt, rows) in enumerate(by_prompt)
    ]
    if "example" in results:
        rows = [[format_feature(results), results["example"]]]
        notes = ["To test its effect against controls, run `sae-jax causal_test`."]
        tables.append(Table("The feature on held-out text", ["feature", "strongest example"], rows, notes))
    return tables


def draw_figures(results: Results) -> list[Figure]:
    comparisons = _compare_by_dose(results)
    similarities = np.array([[row.similarity for row in rows] for rows in comparisons.values()])

    def plot_similarities(axes: Axes) -> None:
        axes.plot(list(comparisons), similarities, color=REFERENCE_COLOUR, linewidth=0.8)
        axes.plot(list(comparisons), similarities.mean(1), "o-", color=PRIMARY_COLOUR)
        axes.set(xlabel="dose", ylabel="matching characters", ylim=(0, 1.05))

    caption = "The share of characters that match the unedited continuation: each prompt, and their mean."
    return [draw_figure(caption, plot_similarities, height=2.6)]


def _describe_divergence(comparison: _Comparison) -> str:
    """Quote both continuations from the first word at which they differ."""
    _, prompt, *texts = comparison
    # A run of ASCII letters is one word, and any other character is a word of its own.
    first, second = (re.findall(r"(?s) ?[A-Za-z]+|.", text) for text in texts)
    equal_pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    prefix = "".join(word for word, _ in equal_pairs)
    context = truncate_text((prompt + prefix)[::-1], MAX_QUOTE_LENGTH)[::-1]
    steered, unedited = (quote_text(truncate_text(text[len(prefix) :], MAX_QUOTE_LENGTH)) for text in texts)
    return f"After {quote_text(context)}, the model writes {steered} instead of {unedited}."


def _compare_by_dose(results: Results) -> dict[float, list[_Comparison]]:
    unedited_texts = [row["text"] for row in results["generations"] if row["dose"] == 0]
    comparisons: dict[float, list[_Comparison]] = collections.defaultdict(list)
    for row in results["generations"]:
        texts = row["text"], unedited_texts[len(comparisons[row["dose"]])]
        similarity = difflib.SequenceMatcher(None, *texts, autojunk=False).ratio()
        comparisons[row["dose"]].append(_Comparison(similarity, row["prompt"], *texts))
    return comparisons
