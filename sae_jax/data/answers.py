"""Prompts with the answer whose probability is read, and the foil that it is compared with."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sae_jax.config.schema import DataConfig
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import TEXT_COLUMNS, check_text_length, read_prompts, read_text_table
from sae_jax.data.tables import convert_to_text, find_column, read_records
from sae_jax.errors import UserError
from sae_jax.runtime import files

_OPENING = re.compile(r"""(?:[\s(\[{“‘/$#@_-]|(?:^|[\s(\[{=])["'])\Z""")
"""The end of a text that a word follows without a space."""


class Prompt(NamedTuple):
    text: str
    answer: str = ""
    """With any leading space. Empty if there is none."""
    foil: str = ""


def needs_space(text: str, continuation: str) -> bool:
    """Return whether ordinary spelling puts a space between `text` and `continuation`."""
    boundary = text[-1:] + continuation[:1]
    return (
        continuation[:1].isalnum()
        and not _OPENING.search(text[-2:])
        and not boundary.isdigit()
        and all(unicodedata.east_asian_width(character) not in "WF" for character in boundary)
    )


def make_prompt(text: str, answer: str, foil: str, add_space: bool) -> Prompt:
    """With `add_space`, an answer or foil that starts a word gets its leading space."""
    if foil and not answer:
        raise UserError(f"the prompt {text[:40]!r} has a foil but no answer")
    if not text.strip():
        raise UserError("a prompt is empty")
    if not (answer and add_space):
        return Prompt(text, answer, foil)

    def prepend_space(word: str) -> str:
        # A space at the prompt's end belongs to the answer's first token.
        has_space = needs_space(text, word) or (text.endswith(" ") and bool(word[:1].strip()))
        return " " * has_space + word

    return Prompt(text.rstrip(" "), prepend_space(answer), prepend_space(foil))


def hash_prompts(prompts: Iterable[Prompt]) -> DataHashes:
    """These match exact copies only, since prompts of one kind share a template by design."""
    return DataHashes(documents=DataHashes.from_texts(prompt.text for prompt in prompts).documents)


def read_answered_prompts(name: str, data: DataConfig, add_space: bool) -> Iterator[Prompt]:
    """Read plain prompts, or a table in which every prompt has an answer."""
    header, _, _ = read_text_table(files.resolve_path(name), data)
    if header is None or find_column(header, ["answer", "foil"]) is None:
        yield from map(Prompt, read_prompts(name, data))
        return
    text_index = find_column(header, (data.column, *TEXT_COLUMNS))
    text_column = "prompt" if text_index is None else header.cells[text_index].lower()
    # Unlike a table's cells, these keep the white space of a JSON string.
    for location, record in read_records(name, data.encoding, (text_column, "answer")):
        text, answer, foil = (
            check_text_length(location, convert_to_text(record.get(column), location))
            for column in (text_column, "answer", "foil")
        )
        if text.strip() and answer:
            yield make_prompt(text, answer, foil, add_space)
        elif text.strip() or answer:
            raise UserError(
                f"{location}, has no {'prompt' if answer else 'answer'}: add it, or remove the row"
            )
