"""Assignment of a report's glossary terms to the tables that first use them."""

import re
from collections.abc import Mapping, Sequence

from sae_jax.report.parts import Table


def assign_terms(
    glossary: Mapping[str, str], tables: Sequence[Table], other_texts: Sequence[str]
) -> list[dict[str, str]]:
    """Return the `glossary` entries to show under each of `tables`.

    A term goes to the first table whose title, header or cells use it. Failing that, it goes to the first
    whose notes use it, or to the first table if only `other_texts` do. Unused terms are omitted.
    A key such as "ΔCE, KL" matches either term.
    """
    texts = [(index, _join_table_text(table)) for index, table in enumerate(tables)]
    texts += [(index, "\n".join(table.notes)) for index, table in enumerate(tables)]
    texts += [(0, "\n".join(other_texts))] * bool(tables)
    entries: list[dict[str, str]] = [{} for _ in tables]
    for term, definition in glossary.items():
        alternatives = "|".join(map(re.escape, term.split(", ")))
        pattern = re.compile(rf"(?<!\w)(?:{alternatives})s?(?!\w)", re.IGNORECASE)
        if (index := next((index for index, text in texts if pattern.search(text)), None)) is not None:
            entries[index][term] = definition
    return entries


def _join_table_text(table: Table) -> str:
    cells = (cell for row in table.rows for cell in row if isinstance(cell, str))
    return "\n".join([table.title, *table.header, *cells])
