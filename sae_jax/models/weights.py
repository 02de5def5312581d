"""Reads safetensors files into a decoder. Each host reads only the shards that its devices hold."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from sae_jax.errors import UserError, get_first_line
from sae_jax.models.decoder import Decoder
from sae_jax.models.layout import StoredTensor
from sae_jax.runtime.fingerprints import fingerprint_file

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPARED_ROW_COUNT = 8192
"""Rows of two matrices that are in memory at once while they are compared."""


class WeightFiles:
    """A model's tensors by name. A file of a Hub model is downloaded when a tensor in it is first read."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._fetch = functools.cache(self._download)
        if single_path := self._fetch(SINGLE_FILE):
            with self._open(single_path) as tensors:
                files = dict.fromkeys(tensors.keys(), SINGLE_FILE)
        elif index_path := self._fetch(INDEX):
            files = json.loads(Path(index_path).read_bytes())["weight_map"]
        else:
            raise UserError(f"the model {model} has no {SINGLE_FILE}; only safetensors weights are read")
        self._tensor_locations = {
            re.sub(r"^(model|transformer)\.", "", key): (key, file) for key, file in files.items()
        }

    def load(self, layout: Decoder, mesh: Mesh) -> Decoder:
        def load_array(stored_tensor: StoredTensor, spec: P) -> jax.Array:
            read = functools.partial(self._read, stored_tensor)
            return jax.make_array_from_callback(stored_tensor.shape, NamedSharding(mesh, spec), read)

        return jax.tree.map(load_array, layout, layout.get_specs())

    def fingerprint(self, layout: Decoder) -> str:
        """Hash 16 by 16 submatrices of the first block. The hash is equal in float32 and bfloat16."""
        digest = hashlib.sha256()
        for linear in (layout.blocks.query, layout.blocks.down):
            submatrix = self._read(linear.weight, (slice(1), slice(16), slice(16)))  # type: ignore[arg-type]
            digest.update(submatrix.astype(jnp.bfloat16).tobytes())
        return digest.hexdigest()[:16]

    def fingerprint_files(self) -> list[str]:
        """Hash every byte of the weights. A Hub model's files are downloaded for it."""
        paths = map(self._fetch, sorted({file for _, file in self._tensor_locations.values()}))
        return [fingerprint_file(path) for path in paths if path]

    def has_distinct_head(self, untied_layout: Decoder) -> bool:
        """Whether the files store an lm_head whose values differ from the embedding's."""
        assert untied_layout.unembedding is not None
        head, embedding = (
            cast(StoredTensor, linear.weight)
            for linear in (untied_layout.unembedding, untied_layout.embedding)
        )
        starts = range(0, head.shape[0], COMPARED_ROW_COUNT)
        chunks = ((slice(start, start + COMPARED_ROW_COUNT), slice(None)) for start in starts)
        return head.name in self._tensor_locations and not all(
            np.array_equal(self._read(head, chunk), self._read(embedding, chunk)) for chunk in chunks
        )

    def _read(self, stored_tensor: StoredTensor, index: tuple[slice, ...]) -> Float[np.ndarray, "..."]:
        spans = [range(size)[part] for part, size in zip(index, stored_tensor.shape, strict=True)]
        result = np.empty([len(span) for span in spans], jnp.dtype(stored_tensor.dtype))
        if stored_tensor.stacked:
            for slot, layer in enumerate(spans[0]):
                result[slot] = self._read_tensor(stored_tensor.name.format(layer), stored_tensor, spans[1:])
        else:
            result[...] = self._read_tensor(stored_tensor.name, stored_tensor, spans)
        return result

    def _read_tensor(
        self, name: str, stored_tensor: StoredTensor, spans: list[range]
    ) -> Float[np.ndarray, "..."]:
        key, file = self._tensor_locations.get(name, (name, ""))
        path = file and self._fetch(file)
        if not path:
            raise UserError(f"the model {self._model} lacks the weight {name}")
        index = [slice(span.start, span.stop) for span in spans]
        index[0] = slice(index[0].start + stored_tensor.first_row, index[0].stop + stored_tensor.first_row)
        axis_step = -1 if stored_tensor.transposed else 1
        # Opened for each tensor, so that the file's pages do not stay in this process's memory.
        with self._open(path) as tensors:
            tensor = tensors.get_slice(key)
            shape, expected_shape = (
                tensor.get_shape()[::axis_step],
                list(stored_tensor.shape[stored_tensor.stacked :]),
            )
            if shape not in (
                expected_shape,
                [3 * expected_shape[0], *expected_shape[1:]] if "c_attn" in name else None,
            ):
                raise UserError(
                    f"the weight {name} of {self._model} is {shape}; its config says {expected_shape}"
                )
            values = tensor[tuple(index[::axis_step])]
        return values.T if stored_tensor.transposed else values

    def _download(self, file: str) -> str | None:
        return cached_file(self._model, file, _raise_exceptions_for_missing_entries=False)

    def _open(self, path: str) -> safe_open:
        try:
            return safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise UserError(f"{path} is not a whole safetensors file: {get_first_line(error)}") from error
