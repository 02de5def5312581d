"""`sae-jax attribute`: find the features that make a prediction."""

from typing import Any

import jax
from etils import epath

from sae_jax.circuits.attribution import attribute_prompts, collect_prompts
from sae_jax.circuits.examples import collect_examples
from sae_jax.commands.study import RANKED_TEXTS_DIRECTORY, Study
from sae_jax.config.studies import AttributeConfig
from sae_jax.data.answers import hash_prompts, make_prompt, read_answered_prompts
from sae_jax.report.page import render_page


def run(config: AttributeConfig, out: epath.PathLike) -> dict[str, Any]:
    add_space = config.add_space and not config.chat
    if config.prompts:
        prompts = collect_prompts(read_answered_prompts(config.prompts, config.data, add_space))
    else:
        prompts = [make_prompt(str(config.prompt), config.answer or "", config.foil or "", add_space)]
    # Rounding the weights to bfloat16 moves an effect by up to 0.06 nats, and a CPU has the memory to spare.
    study = Study(config, default_dtype="float32" if jax.default_backend() == "cpu" else None)
    with study.open_run("attribute", out, {"prompts": config.prompts}) as current_run:
        if stored_results := current_run.read_results():
            return stored_results
        results, features = attribute_prompts(study.lens, prompts, config.top, config.chat, config.seed)
        is_held_out = bool(config.eval.tokens) and study.has_held_out_text
        texts = (
            study.load_held_out_texts(config.eval.tokens) if is_held_out else [item.text for item in prompts]
        )
        for entry, description in zip(
            results["features"], collect_examples(study.lens, features, texts), strict=True
        ):
            entry |= description
        results |= {"saes": study.sae_paths, "has_held_out_examples": is_held_out}
        current_run.start()
        hash_prompts(prompts).save(current_run.output_directory / RANKED_TEXTS_DIRECTORY)
        current_run.finish(results, render_page("attribute", study.config, results))
        return results
