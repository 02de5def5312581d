"""The full study: three depths of llm-jp-3-1.8b, on Japanese and English Wikipedia (hub extra)."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": {"name": "llm-jp/llm-jp-3-1.8b", "dtype": "bfloat16"},
            "data": {
                "train": "hf://wikimedia/wikipedia/20231101.ja:0.5,hf://wikimedia/wikipedia/20231101.en:0.5"
            },
            "sae": {"layers": (4, 12, 20), "width": 32_768, "k": 64},
            "train": {"tokens": 2_000_000},
        }
    )
