"""Harvesting, evaluation, and the two studies that only read."""

import csv
from pathlib import Path

import numpy as np
import scipy.stats
import torch

from baselines.hooks import BATCH_TOKENS, Keys, Model, ModelWithSae, read_json, read_records


def _load_token_rows(path: Path, context: int, bos: int) -> torch.Tensor:
    tokens = np.fromfile(path, "<i4").astype(np.int64)
    return torch.tensor(np.pad(tokens, (0, -len(tokens) % context), constant_values=bos)).view(-1, context)


def harvest(keys: Keys, run_directory: Path) -> float:
    peer, token_count, chunks = Model(keys["model.name"], keys["sae.layers"]), keys["train.tokens"], []
    rows = _load_token_rows(run_directory / "token_rows/train_0.bin", keys["data.context"], peer.bos)
    row_count = int(((rows != peer.bos).sum(1).cumsum(0) < token_count).sum()) + 1
    for tokens in rows[:row_count].split(BATCH_TOKENS // rows.shape[1]):
        chunks.append(peer.read(tokens)[tokens != peer.bos])
    np.save(run_directory / "baseline.npy", activations := torch.cat(chunks)[:token_count].cpu().numpy())
    expected = np.load(run_directory / f"activations/layer_{keys['sae.layers']}.npy", mmap_mode="r")[:64]
    return float(np.abs(activations[:64] - expected).max() / np.abs(expected).max())


def evaluate(keys: Keys, run_directory: Path) -> float:
    """Three whole passes: clean, spliced and zero-ablated."""
    peer, inputs, errors, sums = ModelWithSae(keys), [], 0, torch.zeros(5)
    rows = _load_token_rows(run_directory / "token_rows/held_out_0.bin", peer.context, peer.bos)

    def evaluate_batch(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        is_text = tokens != peer.bos
        target_mask, streams = is_text & is_text.roll(-1, 1), []
        clean = peer.predict(tokens, target_mask, lambda x: streams.append(x) or x)
        mask, (values, indices) = peer.mask(tokens, x := streams[0]), peer.encode(x)
        reconstruction = (
            torch.nn.functional.embedding_bag(
                indices.flatten(0, 1), peer.decoder, mode="sum", per_sample_weights=values.flatten(0, 1)
            ).view_as(x)
            + peer.sae["b_dec"]
        )
        inputs.append(x[mask])
        spliced = peer.predict(tokens, target_mask, lambda x: torch.where(mask[..., None], reconstruction, x))
        zeroed = peer.predict(tokens, target_mask, lambda x: x * ~mask[..., None])
        targets = tokens.roll(-1, 1)[target_mask][:, None]
        losses = [
            -log_probabilities.gather(1, targets).sum() for log_probabilities in (clean, spliced, zeroed)
        ]
        kl = (clean.exp() * (clean - spliced)).sum()
        return (x - reconstruction)[mask].square().sum(), torch.stack([*losses, kl, target_mask.sum()])

    for error, batch_sums in map(evaluate_batch, rows.split(BATCH_TOKENS // 2 // peer.context)):
        errors, sums = errors + error, sums + batch_sums
    x, names = torch.cat(inputs), ("ce_clean", "ce_spliced", "ce_zero_ablated", "kl")
    metrics = {
        "fvu": errors / (x - x.mean(0)).square().sum(),
        **dict(zip(names, sums[:4] / sums[4], strict=True)),
    }
    (reported,) = read_json(run_directory / "results.json")["saes"]
    return max(abs(float(value) - reported[name]) for name, value in metrics.items())


def find(keys: Keys, run_directory: Path) -> None:
    """Compute every latent's AUC. The split differs from sae-jax's, so results are not compared."""
    peer, records = ModelWithSae(keys), read_records(keys["concept"])
    pooled = peer.pool_codes(peer.tokenise([record["text"] for record in records])).cpu().numpy()
    positive = np.array([bool(record["label"]) for record in records])
    for half in (slice(0, None, 2), slice(1, None, 2)):
        scores = pooled[half][:, pooled[half].any(0)]
        np.save(run_directory / "baseline.npy", scipy.stats.rankdata(scores, axis=0)[positive[half]].mean(0))


def cross_lingual(keys: Keys, run_directory: Path) -> float:
    """Correlations within bins of length, without the shuffled control, the bootstrap or the evidence."""
    peer, lines = ModelWithSae(keys), Path(keys["pairs"]).read_text().splitlines()[1:]
    sentences = peer.tokenise([text for line in lines for text in line.split("\t")])
    pooled = peer.pool_codes(sentences).view(len(lines), 2, -1)
    roots = np.sqrt(np.reshape([*map(len, sentences)], (-1, 2)).sum(1))
    bins = torch.tensor(np.digitize(roots, np.histogram_bin_edges(roots, 16)[1:-1]))
    for bin_index in bins.unique():
        pooled[bins == bin_index] -= pooled[bins == bin_index].mean(0)
    r = torch.cosine_similarity(pooled[:, 0], pooled[:, 1], dim=0).tolist()
    with (run_directory / "features.csv").open(encoding="utf-8-sig") as file:
        return max(abs(r[int(row["feature"])] - float(row["r"])) for row in csv.DictReader(file))
