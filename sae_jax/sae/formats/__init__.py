"""Readers for other tools' SAE files. An unsupported setting raises an error that names it.

Each module has `WEIGHTS`, the possible names of its weights file; `read_origin(directory)`, which returns the
origin and, per incompatible model family, an error message; and `build_weights(directory, tensors)`.
"""

from sae_jax.sae.formats import dictionary_learning, gemma_scope, llm_jp, saelens, sparsify

FORMATS = (saelens, sparsify, gemma_scope, dictionary_learning, llm_jp)
