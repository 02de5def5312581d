"""The middle layer of the llm-jp-3-1.8b study at half the width, for one small GPU (hub extra)."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": {"name": "llm-jp/llm-jp-3-1.8b", "dtype": "bfloat16"},
            "data": {
                "train": "hf://wikimedia/wikipedia/20231101.ja:0.5,hf://wikimedia/wikipedia/20231101.en:0.5"
            },
            "sae": {"layers": (12,), "width": 16_384, "k": 64},
            "train": {"tokens": 1_000_000},
        }
    )
