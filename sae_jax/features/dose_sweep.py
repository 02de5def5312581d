"""Generation with one feature added at several doses."""

from collections.abc import Iterable, Sequence
from typing import Any

from sae_jax.config.studies import SteerConfig
from sae_jax.features.batch_cache import BatchDiskCache
from sae_jax.features.descriptions import describe_features
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens
from sae_jax.probing.steering import compute_dose_scale, steered_texts


def generate_by_dose(
    lens: Lens,
    feature: int,
    prompts: Sequence[str],
    held_out_batches: Iterable[EncodedBatch],
    config: SteerConfig,
) -> dict[str, Any]:
    """Return the results of `steer` for `feature` of the first SAE. `held_out_batches` scale the doses."""
    source = lens.model.source
    uses_chat = source.uses_chat(config.chat)
    prompt_ids = source.prompt_rows(prompts, uses_chat)
    source.architecture.check_context(max(map(len, prompt_ids)) + config.length - 1)

    batches, doses = BatchDiskCache(held_out_batches), sorted({0.0, *config.doses})
    maximum = compute_dose_scale(batches, feature)
    amounts = [dose * maximum for dose in doses]
    texts = steered_texts(lens, feature, amounts, prompt_ids, config.length, config.temperature, config.seed)
    return {
        "layer": lens.layers[0],
        "feature": feature,
        **describe_features(batches, 0, [feature])[0],
        "held_out_maximum": maximum,
        "chat": uses_chat,
        "generations": [
            {"prompt": prompt, "dose": dose, "text": text}
            for prompt, prompt_texts in zip(prompts, texts, strict=True)
            for dose, text in zip(doses, prompt_texts, strict=True)
        ],
    }
