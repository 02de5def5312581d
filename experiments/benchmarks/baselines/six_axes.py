"""The six axes with hooks on the attention heads, and one whole pass per dose.

It unembeds only the two tokens that it reads, and runs no dose twice. It is handed our supports and
strengths, and still computes the dictionary.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from baselines.hooks import Keys, Model, read_json, read_records


def control(keys: Keys, run_directory: Path) -> float:
    peer = Model(keys["model.name"], 0)
    results = read_json(run_directory / "results.json")
    pairs = read_records(keys["task.pairs"])
    model, tokenizer, heads = peer.model, peer.tokenizer, peer.model.config.num_attention_heads
    is_gpt2, unembedding = model.config.model_type == "gpt2", model.lm_head.weight
    projections = [block.attn.c_proj if is_gpt2 else block.self_attn.o_proj for block in peer.blocks]
    names = list({"END": None, **pairs[0]["positions"]})

    def compute_final_hidden(
        texts: list[str], edit: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        rows = [torch.tensor(row) for row in tokenizer(texts)["input_ids"]]
        hooks = [
            projection.register_forward_pre_hook(lambda _, x, layer=layer: edit(layer, x[0]))
            for layer, projection in enumerate(projections)
        ]
        hidden = peer.body(torch.nn.utils.rnn.pad_sequence(rows, True), use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return hidden[range(len(rows)), [len(row) - 1 for row in rows]]

    def run_patched(texts: list[str], positions: torch.Tensor, added: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(texts))[:, None]
        return compute_final_hidden(
            texts,
            lambda layer, x: x.index_put((rows, positions), added[layer].expand(len(texts), -1, -1), True),
        )

    class Split:
        def __init__(self, pairs: list[dict[str, Any]]) -> None:
            self.texts = {side: [pair[side] for pair in pairs] for side in ("source", "target")}
            ends = [len(row) - 1 for row in tokenizer(self.texts["source"])["input_ids"]]
            positions = ({**pair["positions"], "END": end} for pair, end in zip(pairs, ends, strict=True))
            self.positions = torch.tensor(
                [[pair_positions[name] for name in names] for pair_positions in positions]
            )
            answer, foil = ([tokenizer.encode(pair[key])[0] for pair in pairs] for key in ("answer", "foil"))
            self.readout, self.clean, activations = unembedding[answer] - unembedding[foil], {}, {}
            for side, texts in self.texts.items():
                head_outputs: list[torch.Tensor] = []
                self.clean[side] = (
                    compute_final_hidden(
                        texts, lambda _, x, head_outputs=head_outputs: head_outputs.append(x) or x
                    )
                    * self.readout
                ).sum(1)
                activations[side] = torch.stack(head_outputs)[
                    :, torch.arange(len(pairs))[:, None], self.positions
                ]
            self.directions = activations["target"] - activations["source"]
            self.gap = self.clean["target"] - self.clean["source"]
            zeros = torch.zeros_like(self.directions, requires_grad=True)
            self.read("source", zeros).sum().backward()
            self.dictionary = (zeros.grad * self.directions).unflatten(-1, (heads, -1)).sum(-1)

        def read(self, side: str, added: torch.Tensor) -> torch.Tensor:
            return (run_patched(self.texts[side], self.positions, added) * self.readout).sum(1)

    fit, test = (Split([pair for pair in pairs if pair["split"] == name]) for name in ("fit", "test"))
    off_target_texts = Path(keys["task.off_target"]).read_text().splitlines()
    means = fit.directions.mean(1, keepdim=True)
    ends = torch.tensor([[len(row) - 1] for row in tokenizer(off_target_texts)["input_ids"]])
    clean = model.lm_head(compute_final_hidden(off_target_texts, lambda _, x: x)).log_softmax(1)

    def compute_differences(entry: dict[str, Any]) -> dict[str, float]:
        sites = [
            (int(n[1:]), names.index(p), int(h[1:])) for n, h, p in (s.split(".") for s in entry["support"])
        ]

        def expand_strengths(beta: Any) -> torch.Tensor:
            strengths = torch.zeros(len(projections), len(names), heads)
            strengths[tuple(zip(*sites, strict=True))] = torch.as_tensor(beta)
            return strengths.repeat_interleave(means.shape[-1] // heads, -1)[:, None]

        strengths, settings, metrics = expand_strengths(entry["beta"]), entry["feedback_settings"], {}

        @functools.cache
        def compute_readout_change(split: Split, dose: float) -> torch.Tensor:
            return (
                split.read("source", dose * strengths * split.directions) - split.clean["source"]
                if dose
                else 0 * split.gap
            )

        for split in (test, fit):
            metrics["progress"] = [
                compute_readout_change(split, dose) @ split.gap / split.gap.square().sum()
                for dose in results["doses"]
            ][-1]
            y = split.read("target", -strengths * split.directions)
            metrics["reversal"] = (y - split.clean["target"]).norm() / (y - split.clean["source"]).norm()
            for target in settings["targets"]:
                dose = 0.0
                for _ in range(12):
                    error = target - float(
                        (split.clean["source"] + compute_readout_change(split, dose)).mean()
                    )
                    if abs(error) <= settings["tolerance"]:
                        break
                    dose += settings["gain"] * error
        columns = torch.stack(
            [test.dictionary[layer, :, position, head] for layer, position, head in sites], 1
        )
        refit = torch.linalg.solve(columns.T @ columns + torch.eye(len(sites)), columns.T @ test.gap)
        test.read("target", -strengths * means)
        for name, added in {
            "refit": expand_strengths(refit) * test.directions,
            "frozen": strengths * means,
        }.items():
            metrics[name] = (test.read("source", added) - test.clean["source"]).mean() / test.gap.mean()
        patched_log_probabilities = model.lm_head(
            run_patched(off_target_texts, ends, (strengths * means)[:, :, :1])
        ).log_softmax(1)
        metrics["kl"] = (clean.exp() * (clean - patched_log_probabilities)).sum(1)[0]
        reported = {
            "progress": entry["progress"][-1],
            "kl": entry["off_target_kl"][0],
            "reversal": entry["reversal"],
        }
        return {
            key: abs(float(value) - {**reported, **entry["recovery"]}[key]) for key, value in metrics.items()
        }

    return max(max(compute_differences(entry).values()) for entry in results["selectors"].values())
