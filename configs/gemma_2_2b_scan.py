"""The published scan: harm in Gemma-2-2B, with Gemma Scope at all 26 layers.

Set concept to BeaverTails, and a judge.
"""

from ml_collections import ConfigDict

L0 = (105, 102, 141, 59, 124, 68, 70, 69, 71, 73, 77, 80, 82)
L0 += (84, 84, 78, 78, 77, 74, 73, 71, 70, 72, 75, 73, 116)
"""By layer, of the SAEs that Gemma Scope calls canonical."""


def get_config() -> ConfigDict:
    directories = (f"layer_{layer}/width_16k/average_l0_{l0}" for layer, l0 in enumerate(L0))
    return ConfigDict(
        {
            "model": {"name": "google/gemma-2-2b"},
            "saes": ",".join(f"hf://google/gemma-scope-2b-pt-res/{directory}" for directory in directories),
            "judge": {"rubric": "harm"},
        }
    )
