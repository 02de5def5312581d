"""SAEDashboard on the features that we showed.

Its pins clash with ours, so it needs an environment of its own.
"""

from pathlib import Path

import torch
from sae_dashboard.data_writing_fns import save_feature_centric_vis
from sae_dashboard.sae_vis_data import SaeVisConfig
from sae_dashboard.sae_vis_runner import SaeVisRunner
from sae_lens import SAE, HookedSAETransformer

from baselines.hooks import Keys, read_json, read_records


def browse(keys: Keys, run_directory: Path) -> None:
    (sae_directory,) = Path(keys["saes"]).glob("saes/*")
    sae, record = SAE.load_from_disk(str(sae_directory)), read_json(sae_directory / "sae_jax.json")["origin"]
    model = HookedSAETransformer.from_pretrained_no_processing(record["model"].rpartition("/")[2])
    span, ids = record["context"] - 1, []
    for document in read_records(keys["data.held_out"]):
        if len(ids) < keys["eval.tokens"]:
            ids += model.tokenizer.encode(document["text"], add_special_tokens=False)
    starts = range(0, keys["eval.tokens"] - span + 1, span)
    tokens = torch.tensor([[model.tokenizer.bos_token_id, *ids[start : start + span]] for start in starts])
    features = [row["feature"] for row in read_json(run_directory / "results.json")["features"]]
    config = SaeVisConfig(sae.cfg.metadata.hook_name, features, minibatch_size_tokens=2048 // span)
    save_feature_centric_vis(
        SaeVisRunner(config).run(sae, model, tokens), str(run_directory / "baseline.html")
    )
