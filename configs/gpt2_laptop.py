"""GPT-2 small on English Wikipedia, which is streamed through the hub extra."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": {"name": "openai-community/gpt2"},
            "data": {"train": "hf://wikimedia/wikipedia/20231101.en"},
            "sae": {"layers": (6,), "width": 12_288, "k": 32},
            "train": {"tokens": 1_000_000},
        }
    )
