"""A first run in a few minutes on a laptop, on text that distilgpt2 writes itself."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": {"name": "distilbert/distilgpt2"},
            "data": {"train": "sampled"},
            "sae": {"layers": (2,), "width": 3072, "k": 32},
            "train": {"tokens": 32_768},
            "eval": {"tokens": 4096},
        }
    )
