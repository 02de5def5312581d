"""`sae-jax browse`: one page on which to read what features fire on."""

from typing import Any

from etils import epath

from sae_jax.commands.study import Study
from sae_jax.config.studies import SHARED, BrowseConfig
from sae_jax.data.prompts import read_pairs
from sae_jax.features.profiles import build_profiles
from sae_jax.report.browse import render_browser


def run(config: BrowseConfig, out: epath.PathLike) -> dict[str, Any]:
    pairs = read_pairs(config.pairs, config.data.encoding, config.sharing.pairs) if config.pairs else None
    study, selected_features = Study(config), None
    if config.features is not None and not (config.features == SHARED and pairs):
        selected_features, _ = study.resolve_features(config.features, config.top)
    with study.open_run("browse", out, {"pairs": config.pairs}) as current_run:
        held_out_batches = study.stream_held_out(config.eval.tokens)
        profiles, token_count = build_profiles(study.lens, held_out_batches, pairs, selected_features, config)
        results = {
            "features": [profile.summary for profile in profiles],
            "tokens": token_count,
            "saes": study.sae_paths,
        }
        details, languages = [profile.details for profile in profiles], list(pairs.sentences) if pairs else []
        # User labels are stored under these keys, which must be stable across releases.
        label_keys = study.saved.compute_fingerprints(2)
        current_run.start()
        current_run.finish(results, render_browser(study.config, results, details, languages, label_keys))
        return results
