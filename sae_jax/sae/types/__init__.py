"""The values of `sae.type`. Each defines how codes are selected, and which prefixes must reconstruct."""

from sae_jax.sae.types.batch_topk import BatchTopK
from sae_jax.sae.types.jumprelu import JumpRelu
from sae_jax.sae.types.matryoshka import Matryoshka
from sae_jax.sae.types.topk import TopK

TYPES: dict[str, type[TopK]] = {
    "topk": TopK,
    "batch_topk": BatchTopK,
    "matryoshka": Matryoshka,
    "jumprelu": JumpRelu,
}
