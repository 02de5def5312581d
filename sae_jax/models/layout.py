"""The mapping from the decoder's weights to the tensors of a Hugging Face checkpoint."""

import dataclasses
from typing import Any

import jax

from sae_jax.models.architecture import Architecture
from sae_jax.models.decoder import Block, Decoder
from sae_jax.models.layers import Linear, Norm


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A placeholder for an unread array. A `{}` in `name` is replaced by the block index."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False
    first_row: int = 0
    """GPT-2 stores queries, keys and values as one matrix."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def stacked(self) -> bool:
        return "{}" in self.name


@dataclasses.dataclass(frozen=True)
class _LayoutBuilder:
    architecture: Architecture
    depth: int
    dtype: str
    split_over: int

    def make_tensor(
        self, name: str, shape: tuple[int, ...], dtype: str = "float32", **tensor_options: Any
    ) -> Any:
        return StoredTensor(name, (self.depth, *shape) if "{}" in name else shape, dtype, **tensor_options)

    def make_linear(
        self, name: str, output_width: int, input_width: int, bias: bool = False, first_row: int = 0
    ) -> Linear:
        transposed = self.architecture.family == "gpt2" and "{}" in name
        divisible_axes = [
            axis for axis, size in ((-2, output_width), (-1, input_width)) if size % self.split_over == 0
        ]
        return Linear(
            self.make_tensor(
                f"{name}.weight",
                (output_width, input_width),
                self.dtype,
                transposed=transposed,
                first_row=first_row,
            ),
            self.make_tensor(f"{name}.bias", (output_width,), first_row=first_row) if bias else None,
            split_axis=divisible_axes[0] if divisible_axes and self.split_over > 1 else None,
        )

    def make_norm(self, name: str, width: int | None = None) -> Norm:
        shape = (width or self.architecture.width,)
        bias = self.make_tensor(f"{name}.bias", shape) if self.architecture.norm == "layer" else None
        return Norm(self.make_tensor(f"{name}.weight", shape), bias)


def build_layout(
    architecture: Architecture, dtype: str, depth: int | None = None, split_over: int = 1
) -> Decoder:
    """Return a decoder whose leaves are `StoredTensor` placeholders.

    With `depth`, it has only that many blocks and cannot compute logits. Its matrices are sharded over
    `split_over` devices.
    """
    builder = _LayoutBuilder(architecture, depth or architecture.layers, dtype, split_over)
    is_gpt2, is_full_depth = architecture.family == "gpt2", depth is None
    embedding_shape = (architecture.vocabulary, architecture.width)
    return Decoder(
        embedding=builder.make_linear("wte" if is_gpt2 else "embed_tokens", *embedding_shape),
        position_embedding=builder.make_linear("wpe", architecture.max_context, architecture.width)
        if is_gpt2
        else None,
        blocks=_build_gpt2_blocks(builder) if is_gpt2 else _build_llama_blocks(builder),
        final_norm=builder.make_norm("ln_f" if is_gpt2 else "norm") if is_full_depth else None,
        unembedding=builder.make_linear("lm_head", *embedding_shape)
        if is_full_depth and not architecture.tied_embeddings
        else None,
        architecture=architecture,
    )


def count_bytes(decoder: Decoder) -> int:
    leaves = (jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(decoder))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def _build_gpt2_blocks(builder: _LayoutBuilder) -> Block:
    width, mlp_width = builder.architecture.width, builder.architecture.mlp_width
    query, key, value = (
        builder.make_linear("h.{}.attn.c_attn", width, width, True, index * width) for index in range(3)
    )
    return Block(
        attention_norm=builder.make_norm("h.{}.ln_1"),
        query=query,
        key=key,
        value=value,
        output=builder.make_linear("h.{}.attn.c_proj", width, width, True),
        mlp_norm=builder.make_norm("h.{}.ln_2"),
        up=builder.make_linear("h.{}.mlp.c_fc", mlp_width, width, True),
        down=builder.make_linear("h.{}.mlp.c_proj", width, mlp_width, True),
    )


def _build_llama_blocks(builder: _LayoutBuilder) -> Block:
    architecture = builder.architecture
    heads_width, kv_width = (
        architecture.heads * architecture.head_width,
        architecture.kv_heads * architecture.head_width,
    )
    block = Block(
        attention_norm=builder.make_norm("layers.{}.input_layernorm"),
        query=builder.make_linear(
            "layers.{}.self_attn.q_proj", heads_width, architecture.width, architecture.qkv_bias
        ),
        key=builder.make_linear(
            "layers.{}.self_attn.k_proj", kv_width, architecture.width, architecture.qkv_bias
        ),
        value=builder.make_linear(
            "layers.{}.self_attn.v_proj", kv_width, architecture.width, architecture.qkv_bias
        ),
        output=builder.make_linear(
            "layers.{}.self_attn.o_proj", architecture.width, heads_width, architecture.output_bias
        ),
        mlp_norm=builder.make_norm("layers.{}.post_attention_layernorm"),
        gate=builder.make_linear(
            "layers.{}.mlp.gate_proj", architecture.mlp_width, architecture.width, architecture.mlp_bias
        ),
        up=builder.make_linear(
            "layers.{}.mlp.up_proj", architecture.mlp_width, architecture.width, architecture.mlp_bias
        ),
        down=builder.make_linear(
            "layers.{}.mlp.down_proj", architecture.width, architecture.mlp_width, architecture.mlp_bias
        ),
    )
    if architecture.head_norms:
        block = block.replace(
            query_norm=builder.make_norm("layers.{}.self_attn.q_norm", architecture.head_width),
            key_norm=builder.make_norm("layers.{}.self_attn.k_norm", architecture.head_width),
        )
    if architecture.output_norms:
        # Gemma-2 gives Llama's name for the norm before the MLP to the norm after attention.
        block = block.replace(
            attention_output_norm=block.mlp_norm,
            mlp_norm=builder.make_norm("layers.{}.pre_feedforward_layernorm"),
            mlp_output_norm=builder.make_norm("layers.{}.post_feedforward_layernorm"),
        )
    return block
