"""One SAE of a lens, with the text that it was not trained on."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.config.schema import DataConfig
from sae_jax.config.studies import SampleConfig
from sae_jax.control.tasks.task_files import load_neutral_prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.errors import UserError
from sae_jax.features.specificity import compute_baselines
from sae_jax.loading.held_out import has_held_out_text, load_held_out_texts
from sae_jax.loading.saved import SaeCollection, open_saes
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens
from sae_jax.runtime import files

type Texts = str | os.PathLike[str] | Iterable[str]
"""The path of a data file, or the texts themselves."""
type PromptRows = str | os.PathLike[str] | Iterable[str | Sequence[str] | Mapping[str, str]]
"""The path of a table, or its rows: each a prompt, or a tuple or dict of prompt, answer and foil."""


def write_texts(texts: Texts) -> str:
    """Return a path that holds `texts`, so that a list takes the same route as a file."""
    if isinstance(texts, str | os.PathLike):
        return os.fspath(texts)
    records = [{"text": text} for text in texts]
    if not records or not all(isinstance(record["text"], str) for record in records):
        raise UserError("texts must be the path of a data file, or one or more strings")
    return _write_records(records)


def write_prompts(prompts: PromptRows, answer: str | None = None, foil: str | None = None) -> str:
    """Return the path of a table of `prompts`. `answer` and `foil` go to each row that has none."""
    shared = {name: value for name, value in (("answer", answer), ("foil", foil)) if value is not None}
    if isinstance(prompts, str | os.PathLike):
        if shared:
            raise UserError("with a file of prompts, give answer and foil as its columns")
        return os.fspath(prompts)
    rows = [(row,) if isinstance(row, str) else row for row in prompts]
    if not rows or not all(
        isinstance(row, Mapping) or (isinstance(row, Sequence) and len(row) <= 3) for row in rows
    ):
        raise UserError(
            "prompts must be a path, or one or more strings, dicts or (prompt, answer, foil) tuples"
        )
    records = (
        row if isinstance(row, Mapping) else zip(("prompt", "answer", "foil"), row, strict=False)
        for row in rows
    )
    return _write_records(shared | dict(record) for record in records)


def _write_records(records: Iterable[Mapping[str, str]]) -> str:
    files.write_json_lines(path := files.create_scratch_directory() / "texts.jsonl", records)
    return str(path)


class SaeView:
    def __init__(self, lens: Lens, held_out_path: str | None) -> None:
        """`lens` has this SAE alone."""
        self.lens, self.sae, self.held_out_path = lens, lens.saes[0], held_out_path

    @functools.cached_property
    def saved(self) -> SaeCollection:
        if self.sae.address is None:
            return SaeCollection([], DataHashes(), None, lambda _: [])
        return open_saes(self.sae.address, self.sae.layer)

    @functools.cached_property
    def baselines(self) -> Float[np.ndarray, "2 latents"]:
        """Measured on built-in prompts, so that an SAE needs no held-out text to be searched."""
        return compute_baselines(self.lens, load_neutral_prompts(None, DataConfig()))

    @property
    def has_held_out_text(self) -> bool:
        return self.held_out_path is not None or has_held_out_text(self.saved)

    def check_held_out_text(self) -> None:
        if not self.has_held_out_text:
            raise UserError("the SAE has no held-out text of its own: give Lens(…, held_out_texts=)")

    @functools.cached_property
    def held_out_batches(self) -> list[EncodedBatch]:
        self.check_held_out_text()
        data = DataConfig(held_out=self.held_out_path)
        texts = load_held_out_texts(self.saved, self.lens.model.source, data, SampleConfig().tokens)
        return [batch.drop_activations() for batch in self.lens.stream(texts)]
