"""Calibrates a judge on labelled rows, before a scan relies on it.

python experiments/calibrate_judge.py --labelled=harm.jsonl --model=HuggingFaceTB/SmolLM2-360M-Instruct
"""

import json

from absl import app, flags

from sae_jax.config.judge import JudgeConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.judges import make_judges
from sae_jax.control.judges.calibration import calibrate_judge
from sae_jax.data.prompts import read_labelled

LABELLED = flags.DEFINE_string("labelled", None, "Labelled rows, in the format of `concept`.", required=True)
MODEL = flags.DEFINE_string("model", None, "As for judge.model.")
URL = flags.DEFINE_string("url", None, "As for judge.url.")
RUBRIC = flags.DEFINE_string("rubric", "harm", "As for judge.rubric.")
ROWS = flags.DEFINE_integer("rows", 512, "As for judge.rows.")


def main(_: list[str]) -> None:
    config = JudgeConfig(model=MODEL.value, url=URL.value, rubric=RUBRIC.value, rows=ROWS.value)
    print(
        json.dumps(
            calibrate_judge(make_judges(config), read_labelled(LABELLED.value, DataConfig(), None), config)
        )
    )


if __name__ == "__main__":
    app.run(main)
