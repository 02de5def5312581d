"""The files that `harvest` wrote."""

from sae_jax.config.loading import list_keys
from sae_jax.config.schema import TrainConfig
from sae_jax.report.parts import Results, Table, describe_overlap, format_count

USED_KEYS = ("sae.layers", "sae.component", "train.tokens")
GLOSSARY = {
    "layer": "The block whose activations were saved, counted from 0.",
    "tokens": "Those that passed the mask, which drops BOS, padding, and norms above 10 times the median.",
    "width": "The length of each token's activation vector.",
}


def build_summary(results: Results) -> list[str]:
    entries = results["activations"]
    layers = list(dict.fromkeys(str(entry["layer"]) for entry in entries))
    token_counts = {entry.get("held_out", False): entry["tokens"] for entry in reversed(entries)}
    counts = " and ".join(
        f"{count:,} {'held-out' if is_held_out else 'training'}"
        for is_held_out, count in sorted(token_counts.items())
    )
    return [
        f"Saved the activations of layer{'s' * (len(layers) > 1)} {', '.join(layers)} on {counts} tokens, "
        f"in {format_count(len(entries), '.npy file')}."
    ]


def build_tables(results: Results) -> list[Table]:
    rows = [
        [str(entry["layer"]), f"{entry['tokens']:,}", f"{entry['width']:,}", entry["path"]]
        for entry in results["activations"]
    ]
    return [Table("Activations", ["layer", "tokens", "width", "file"], rows, describe_overlap(results))]


def get_unused_settings(results: Results) -> list[str]:
    return [
        key for key in list_keys(TrainConfig) if key.startswith(("sae.", "train.")) and key not in USED_KEYS
    ]
