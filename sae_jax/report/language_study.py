"""The summary and first table of each step's report, from `language_study`."""

import dataclasses

from sae_jax.report import browse, causal_test, cross_lingual, evaluate, steer
from sae_jax.report.parts import Figure, Results, Table

STEPS = {
    "cross_lingual": cross_lingual,
    "causal_test": causal_test,
    "train": evaluate,
    "steer": steer,
    "browse": browse,
}
"""In the order of the report: the findings come first."""
DETAIL_STEPS = ("steer", "browse")
GLOSSARY = {**evaluate.GLOSSARY, **steer.GLOSSARY, **causal_test.GLOSSARY, **cross_lingual.GLOSSARY}


def build_summary(results: Results) -> list[str]:
    """Return one paragraph for each step that has a finding."""
    return [
        " ".join(module.build_summary(results[name]))
        if name in results
        else f"{name} did not run: {results['not_run'][name]}."
        for name, module in STEPS.items()
        if name not in DETAIL_STEPS
    ]


def build_tables(results: Results) -> list[Table]:
    tables = []
    for name, module in STEPS.items():
        if name not in results:
            tables.append(Table(f"{name} did not run", [], [], [results["not_run"][name]]))
            continue
        table, is_detail = module.build_tables(results[name])[0], name in DETAIL_STEPS
        notes = [*table.notes, *(module.build_summary(results[name]) if is_detail else [])]
        tables.append(
            dataclasses.replace(
                table,
                title=f"{name}: {table.title}",
                notes=notes,
                link=f"{name}/report.html",
                detail=is_detail,
            )
        )
    return tables


def draw_figures(results: Results) -> list[Figure]:
    effects = causal_test.draw_figures(results["causal_test"])[:1] if "causal_test" in results else []
    return cross_lingual.draw_figures(results["cross_lingual"])[:1] + effects
