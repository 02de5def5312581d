"""From text to a saved SAE, as a user of each library would write it."""

import gzip
import json
from pathlib import Path

import torch
from datasets import Dataset
from steppers import SAELENS_LEAN, torch_device
from transformers import AutoConfig, AutoModel, AutoTokenizer

from baselines.hooks import Keys


def sparsify(keys: Keys, run_directory: Path) -> None:
    from sparsify import SaeConfig, TrainConfig, Trainer
    from sparsify.data import chunk_and_tokenize

    name, context = keys["model.name"], keys["data.context"]
    rows = chunk_and_tokenize(
        _load_documents(keys), AutoTokenizer.from_pretrained(name), max_seq_len=context, num_proc=1
    )
    model = (
        AutoModel.from_pretrained(name, dtype=getattr(torch, keys["model.dtype"])).to(torch_device()).eval()
    )
    config = TrainConfig(
        SaeConfig(num_latents=keys["sae.width"], k=keys["sae.k"]),
        batch_size=keys["train.batch"] // context,
        layers=[keys["sae.layers"]],
        log_to_wandb=False,
        save_dir=str(run_directory / "sparsify"),
    )
    Trainer(config, rows.select(range(keys["train.tokens"] // context)), model).fit()


def saelens(keys: Keys, run_directory: Path) -> None:
    from sae_lens import (
        LanguageModelSAERunnerConfig,
        LanguageModelSAETrainingRunner,
        LoggingConfig,
        TopKTrainingSAEConfig,
    )

    architecture = AutoConfig.from_pretrained(keys["model.name"])
    blocks = "transformer.h" if architecture.model_type == "gpt2" else "model.layers"
    sizes = {"d_in": architecture.hidden_size, "d_sae": keys["sae.width"], "k": keys["sae.k"]}
    config = LanguageModelSAERunnerConfig(
        sae=TopKTrainingSAEConfig(**sizes, **SAELENS_LEAN, use_sparse_activations=True),
        model_name=keys["model.name"],
        model_class_name="AutoModelForCausalLM",
        model_from_pretrained_kwargs={"dtype": keys["model.dtype"]},
        hook_name=f"{blocks}.{keys['sae.layers']}",
        is_dataset_tokenized=False,
        streaming=False,
        context_size=keys["data.context"],
        training_tokens=keys["train.tokens"],
        train_batch_size_tokens=keys["train.batch"],
        # With no mixing, its buffer reads no more tokens than it trains on.
        activations_mixing_fraction=0.0,
        store_batch_size_prompts=1024 // keys["data.context"],
        n_batches_in_buffer=1024 // keys["data.context"],
        device=torch_device(),
        logger=LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(run_directory / "saelens"),
    )
    LanguageModelSAETrainingRunner(config, override_dataset=_load_documents(keys)).run()


def _load_documents(keys: Keys) -> Dataset:
    """Only as much of the corpus as the job needs, so that no peer tokenises the rest."""
    texts, character_count, path = [], 0, keys["data.train"]
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
        while character_count < 8 * keys["train.tokens"] and (line := lines.readline()):
            texts.append(json.loads(line)["text"])
            character_count += len(texts[-1])
    return Dataset.from_dict({"text": texts})
