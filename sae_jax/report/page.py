"""A command's results as report.html, one file that needs no network, and as text for the terminal.

The module named after the command defines, each as a function of the results:

- `build_summary`: one or two plain sentences that state the finding. They open every rendering.
- `build_tables`: the tables. Those with `detail` set appear only on the page.
- `draw_figures`, optional: the first figure precedes the tables, and the others follow them.
- `get_unused_settings`, optional: config keys or key prefixes (`judge.`) to omit from the page's settings.

It may also define `GLOSSARY`, whose terms are explained under the first table that uses them.
"""

import importlib
from types import ModuleType
from typing import Any

import jinja2
from tabulate import tabulate

from sae_jax.config.loading import get_values
from sae_jax.config.schema import Config
from sae_jax.report.glossary import assign_terms
from sae_jax.report.parts import Results, Table, format_cell, get_peak

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sae_jax.report"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
)
TEMPLATES.filters["peak"] = get_peak


def render_page(command: str, config: Config, results: Results) -> str:
    module = get_report_module(command)
    unused_prefixes = tuple(_call_optional(module, "get_unused_settings", results))
    settings = {
        key: value
        for key, value in get_values(config).items()
        if value is not None and not key.startswith(unused_prefixes)
    }
    return TEMPLATES.get_template("report.html").render(
        command=command, model=config.model.name, settings=settings, **build_content(module, results)
    )


def render_text(command: str, results: Results) -> str:
    module = get_report_module(command)
    summary = "\n".join(_call_optional(module, "build_summary", results))
    tables = [_format_table(table) for table in module.build_tables(results) if not table.detail]
    return "\n\n".join(filter(None, [summary, *tables]))


def build_content(module: ModuleType, results: Results) -> dict[str, Any]:
    """Return the template variables. Each table is paired with the glossary entries shown under it."""
    summary = _call_optional(module, "build_summary", results)
    figures = _call_optional(module, "draw_figures", results)
    tables = sorted(module.build_tables(results), key=lambda table: table.detail)
    other_texts = [*summary, *(figure.caption for figure in figures)]
    terms = assign_terms(getattr(module, "GLOSSARY", {}), tables, other_texts)
    return {"summary": summary, "figures": figures, "tables": list(zip(tables, terms, strict=True))}


def get_report_module(command: str) -> ModuleType:
    return importlib.import_module(f"sae_jax.report.{'evaluate' if command == 'train' else command}")


def _call_optional(module: ModuleType, name: str, results: Results) -> list[Any]:
    return getattr(module, name)(results) if hasattr(module, name) else []


def _format_table(table: Table) -> str:
    rows = [list(map(format_cell, row)) for row in table.rows]
    body = tabulate(rows, table.header if any(table.header) else (), disable_numparse=True)
    return "\n".join(filter(None, [table.title, body, *table.notes]))
