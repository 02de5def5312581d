"""Baselines for steer and layer_scan, with one batched `generate` call per edit.

Each returns the fraction of texts that differ from sae-jax's.
"""

import functools
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from baselines.hooks import Keys, ModelWithSae, read_json, read_records


def steer(keys: Keys, run_directory: Path) -> float:
    peer = ModelWithSae(keys)
    results = read_json(run_directory / "results.json")
    remaining_token_count = keys["eval.tokens"]
    documents = []
    for record in read_records(keys["data.held_out"]):
        if remaining_token_count:
            documents.append(peer.tokenise([record["text"]])[0][:remaining_token_count])
            remaining_token_count -= len(documents[-1])
    # The same work as ours on another sample of the file, so the doses take their scale from ours.
    peer.pool_codes(documents)[:, results["feature"]].max().item()
    vector = results["held_out_maximum"] * peer.decoder[results["feature"]]
    rows, mismatches = peer.rows(Path(keys["prompts"]).read_text().splitlines()), []
    for dose in sorted({generation["dose"] for generation in results["generations"]}):
        generated = peer.generate(rows, keys["length"], lambda x, dose=dose: dose * vector).tolist()
        expected = [generation["text"] for generation in results["generations"] if generation["dose"] == dose]
        mismatches += [peer.text(tokens) != text for tokens, text in zip(generated, expected, strict=True)]
    return float(np.mean(mismatches))


def layer_scan(keys: Keys, run_directory: Path) -> float:
    """Scan one layer and one grouping, with the groups from `run_directory` and no judge."""
    peer, (path,), length = ModelWithSae(keys), (run_directory / "layers").iterdir(), keys["scan.length"]
    layer, rows = read_json(path), peer.rows(read_json(run_directory / "plan.json")["prompts"])
    texts = [record["text"] for record in read_records(keys["concept"])[: keys["groups.texts"]]]
    means = peer.pool_codes(peer.tokenise(texts)).mean(0) @ peer.decoder
    cell = layer["cells"][0]

    def generate_steered(direction: torch.Tensor) -> torch.Tensor:
        vector = cell["dose"] * layer["norm"] * normalize(direction, dim=0)
        generated = peer.generate(rows, length, lambda x: vector)
        compute_log_probabilities(tuple(map(tuple, generated.tolist())))
        return generated

    @functools.cache
    def compute_log_probabilities(responses: tuple[tuple[int, ...], ...]) -> torch.Tensor:
        tokens = peer.padded([[*row, *response[:-1]] for row, response in zip(rows, responses, strict=True)])
        response_offsets = (
            torch.arange(tokens.shape[1]) - torch.tensor([len(row) - 1 for row in rows])[:, None]
        )
        predicted = peer.predict(tokens, (response_offsets >= 0) & (response_offsets < length))
        return predicted.gather(1, torch.tensor(responses).view(-1, 1))

    def compute_ablation_delta(group: list[int], x: torch.Tensor) -> torch.Tensor:
        values, indices = peer.encode(x)
        return (
            -(values[..., None] * (indices[..., None] == torch.tensor(group))).sum(-2) @ peer.decoder[group]
        )

    generate_steered(0 * means)
    generate_steered(means)
    generated = [generate_steered(peer.decoder[group].sum(0)) for group in cell["members"]]
    generated += [
        peer.generate(rows, length, functools.partial(compute_ablation_delta, group))
        for group in cell["members"]
    ]
    neutral = peer.padded(peer.rows(Path(keys["scan.neutral"]).read_text().splitlines()))
    for edit in (lambda x: x, lambda x: x + compute_ablation_delta(cell["members"][0], x)):
        peer.predict(neutral, neutral != peer.bos, edit)

    expected = [
        record["response"]
        for name in (f"layer_{layer['layer']}", "defence")
        for record in read_records(run_directory / f"generations/{name}.jsonl")
        if record["grouping"] in (cell["grouping"], "defence")
    ]
    texts = [peer.text(tokens) for tokens in torch.cat(generated).tolist()]
    return float(
        np.mean([text != expected_text for text, expected_text in zip(texts, expected, strict=True)])
    )
