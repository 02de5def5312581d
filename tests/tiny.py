"""Small models, corpora and activations, and helpers that run commands."""

import importlib
import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from sae_jax.cli import COMMANDS
from sae_jax.config.loading import build_config
from sae_jax.models.architecture import read_architecture
from sae_jax.models.layout import build_layout

BOS = 256
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
CHAT_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(directory, special_tokens=("<s>",), **settings):
    """One token per byte, and then the special tokens."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    settings = settings or {"bos_token": "<s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(directory)


def write_weights(directory, config, value):
    """A model whose every tensor is `value(name, shape)`."""
    config.save_pretrained(directory)
    write_tokenizer(directory)
    tensors = {
        name: np.asarray(value(name, tensor_spec.shape[tensor_spec.stacked :]), np.float32)
        for tensor_spec in jax.tree.leaves(build_layout(read_architecture(config), "float32"))
        for name in dict.fromkeys(map(tensor_spec.name.format, range(config.num_hidden_layers)))
    }
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return directory


def write_model(directory, seed=0, embedding_scale=1, vocabulary_size=257):
    """A random Llama of three blocks. With large embeddings, its activations follow the current token."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=vocabulary_size, max_position_embeddings=64)
    config.save_pretrained(directory)
    write_tokenizer(directory)
    rng, tensors = np.random.default_rng(seed), {}
    for tensor_spec in jax.tree.leaves(build_layout(read_architecture(config), "float32")):
        values = rng.standard_normal(tensor_spec.shape, np.float32)
        values = 1 + 0.1 * values if "norm" in tensor_spec.name else values * tensor_spec.shape[-1] ** -0.5
        values *= embedding_scale if "embed" in tensor_spec.name else 1
        for layer, tensor in enumerate(values if tensor_spec.stacked else [values]):
            tensors[tensor_spec.name.format(layer)] = tensor
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return directory


def write_chat_model(directory, **settings):
    """By default like Qwen's chat models: no BOS, and the end of a turn as EOS."""
    write_model(directory, embedding_scale=12, vocabulary_size=259)
    write_tokenizer(directory, CHAT_TOKENS, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE, **settings)
    return directory


def documents(count, alphabet, seed=0):
    rng = np.random.default_rng(seed)

    def sample_word():
        return "".join(rng.choice(list(alphabet), rng.integers(2, 7)))

    return [" ".join(sample_word() for _ in range(rng.integers(4, 20))) for _ in range(count)]


def write_corpus(path, count, alphabet):
    texts = documents(count, alphabet)
    lines = [json.dumps({"text": text}) for text in texts] if path.suffix == ".jsonl" else texts
    path.write_text("\n".join(lines) + "\n")
    return path


def planted(tokens, width=32, features=48, active=3, seed=0):
    """Sparse sums of known directions, far from the origin and far from unit scale."""
    rng = np.random.default_rng(seed)
    directions = rng.standard_normal((features, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    active_indices = np.argsort(rng.random((tokens, features)), axis=1)[:, :active]
    x = np.einsum("tk,tkd->td", rng.uniform(1, 3, active_indices.shape), directions[active_indices])
    return (7 * (x + 0.02 * rng.standard_normal(x.shape)) + 5).astype(np.float32), directions


def run(command, keys, output_directory):
    return importlib.import_module(f"sae_jax.commands.{command}").run(
        build_config(COMMANDS[command].config, keys), output_directory
    )


def arguments(command, keys, output_directory):
    return [command, *(f"--config.{key}={value}" for key, value in keys.items()), f"--out={output_directory}"]


def weights(output_directory):
    """Every saved tensor of a run."""
    tensors_by_sae = {
        path.parent.name: safetensors.numpy.load_file(path)
        for path in Path(output_directory).glob("saes/*/*.safetensors")
    }
    assert tensors_by_sae
    return tensors_by_sae


def results(output_directory):
    return json.loads((Path(output_directory) / "results.json").read_text())


def read_file_contents(directory):
    return {
        path: path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def dense_codes(scores, k):
    """TopK of ReLU, by sorting."""
    kth = np.sort(scores, axis=-1)[..., -k, None]
    return np.where((scores >= kth) & (scores > 0), scores, 0)


def dense_rebuild(tensors, x, k):
    """A saved SAE in float64: its codes and its output."""
    parameters = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    codes = dense_codes((x - parameters["b_dec"]) @ parameters["W_enc"] + parameters["b_enc"], k)
    return codes, codes @ parameters["W_dec"] + parameters["b_dec"]


def dense_fvu(x, reconstruction):
    x = x.astype(np.float64)
    return np.square(x - reconstruction).sum() / np.square(x - x.mean(0)).sum()


def read_held_out_indices(run_directory):
    """Return the indices of the rows that a run on one .npy file held out."""
    return np.fromfile(Path(run_directory) / "token_rows/held_out_0_rows.bin", "<i8")
