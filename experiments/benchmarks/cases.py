"""What each command is timed on: its keys at a scale of 1 or 10, its baselines, and its products."""

import csv
import dataclasses
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from measuring import HERE, run_command

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks import load_task
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.data.prompts import read_labelled, read_pairs
from sae_jax.models.source import ModelSource

LATENTS, K, BATCH, CONTEXT = 9216, 48, 512, 64
DASHBOARD_MODEL = "openai-community/gpt2"
"""SAEDashboard reads only the models that TransformerLens knows."""
COMMANDS = (
    *("train", "harvest", "evaluate", "find", "browse"),
    *("steer", "cross_lingual", "causal_test", "control", "layer_scan"),
)


@dataclasses.dataclass(frozen=True)
class Case:
    size: str
    keys: dict[str, Any]
    baselines: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Cases:
    """Each command is a method, which writes its inputs to `directory`."""

    directory: Path
    model: str
    text: str
    pairs: str
    concept: str

    def train(self, scale: int) -> Case:
        keys = self._make_training_keys(self.model, 2048 * scale)
        return Case(f"{keys['train.tokens']:,} tokens", keys, ("training:sparsify", "training:saelens"))

    def harvest(self, scale: int) -> Case:
        return dataclasses.replace(self.train(scale), baselines=("reading:harvest",))

    def evaluate(self, scale: int) -> Case:
        keys = self._make_held_out_keys(self.model, 512 * scale)
        return Case(f"{keys['eval.tokens']:,} tokens", keys, ("reading:evaluate",))

    def find(self, scale: int) -> Case:
        keys = {"saes": self._train_sae(self.model), "concept": self._write_labelled(50 * scale)}
        return Case(f"{50 * scale} texts", keys, ("reading:find",))

    def browse(self, scale: int) -> Case:
        keys = self._make_held_out_keys(DASHBOARD_MODEL, 3072 * scale)
        return Case(f"{keys['eval.tokens']:,} tokens", keys, ("dashboard:browse",))

    def steer(self, scale: int) -> Case:
        keys = {**self._make_held_out_keys(self.model, 5120), "feature": self._rank_features(), "chat": False}
        keys |= {"prompts": self._write_openings(3 * scale), "length": 24}
        return Case(f"{3 * scale} prompts", keys, ("generating:steer",))

    def cross_lingual(self, scale: int) -> Case:
        sentences = self._read_sentences(40 * scale)
        lines = map("\t".join, [sentences, *zip(*sentences.values(), strict=True)])
        keys = {"saes": self._train_sae(self.model), "pairs": self._write_lines(f"pairs_{scale}.tsv", lines)}
        return Case(f"{40 * scale} pairs", keys, ("reading:cross_lingual",))

    def causal_test(self, scale: int) -> Case:
        """With the default's proportions of tested, steered and other prompts."""
        prompts = self._write_lines(
            f"sentences_{scale}.txt", next(iter(self._read_sentences(24 * scale).values()))
        )
        keys = {"saes": self._train_sae(self.model), "prompts": prompts, "features": self._rank_features()}
        keys |= {"test.features": 1, "test.prompts": 4 * scale, "test.fires_on": 1}
        keys |= {"test.steering_prompts": max(round(4 * scale * 16 / 200), 1)}
        return Case(f"{4 * scale} prompts", keys, ("causal:causal_test",))

    def control(self, scale: int) -> Case:
        task = load_task(TaskConfig(name="ioi", count=3 * scale), ModelSource(self.model))
        records = (
            {"source": pair.source, "target": pair.target, "positions": pair.positions}
            | {"answer": f" {pair.options[0][0]}", "foil": f" {pair.options[1][0]}"}
            | {"split": "test" if pair.held_out else "fit"}
            for pair in task.pairs
        )
        keys = {"model.name": self.model, "task.name": "ioi", "axes.random_supports": 0}
        keys["task.pairs"] = self._write_lines(f"ioi_{scale}.jsonl", map(json.dumps, records))
        keys["task.off_target"] = self._write_lines("off_target.txt", task.off_target[:8])
        keys["selectors"] = "driver_omp,coverage_driver,top_k"
        return Case(f"{6 * scale} pairs", keys, ("six_axes:control",))

    def layer_scan(self, scale: int) -> Case:
        keys = {"saes": self._train_sae(self.model), "concept": self._write_labelled(200), "groups.texts": 48}
        keys |= {
            "prompts": self._write_openings(2 * scale),
            "scan.neutral": self._write_openings(4),
            "scan.chat": False,
        }
        keys |= {"scan.groupings": "cluster", "scan.controls": 19, "scan.length": 8}
        keys["judge.function"] = f"{HERE / 'judge.py'}:judge"
        return Case(f"{2 * scale} prompts", keys, ("generating:layer_scan",))

    def _make_training_keys(self, model: str, token_count: int) -> dict[str, Any]:
        keys = {"model.name": model, "data.train": self.text, "data.context": CONTEXT, "eval.tokens": 0}
        keys |= {"sae.layers": ModelSource(model).architecture.layers // 2, "sae.width": LATENTS, "sae.k": K}
        return keys | {"train.tokens": token_count, "train.batch": BATCH, "train.passes": 1}

    def _train_sae(self, model: str) -> str:
        output_directory = self.directory / f"sae_{model.rpartition('/')[2]}"
        if not (output_directory / "results.json").exists():
            run_command(
                "train", {**self._make_training_keys(model, 8192), "train.passes": 4}, output_directory
            )
        return str(output_directory)

    def _rank_features(self) -> str:
        """Features that fire on common words."""
        if not ((output_directory := self.directory / "ranked") / "results.json").exists():
            text = "The man said that he was in the house, and I do not want to go."
            run_command(
                "find", {"saes": self._train_sae(self.model), "text": text, "top": 300}, output_directory
            )
        return str(output_directory)

    def _make_held_out_keys(self, model: str, token_count: int) -> dict[str, Any]:
        documents = read_documents(parse_corpora("--text", self.text)[0], DataConfig())
        lines = (json.dumps({"text": text}) for text in itertools.islice(documents, 200, 300))
        return {
            "saes": self._train_sae(model),
            "data.held_out": self._write_lines("held_out.jsonl", lines),
            "eval.tokens": token_count,
        }

    def _read_sentences(self, count: int) -> dict[str, list[str]]:
        return read_pairs(self.pairs, "utf-8-sig", count).sentences

    def _write_labelled(self, count: int) -> str:
        rows = read_labelled(self.concept, DataConfig(), None).select_rows(range(count))
        records = (
            {"text": text, "label": int(label)} for text, label in zip(rows.texts, rows.labels, strict=True)
        )
        return self._write_lines(f"concept_{count}.jsonl", map(json.dumps, records))

    def _write_openings(self, count: int) -> str:
        texts = read_labelled(self.concept, DataConfig(), None).texts
        openings = dict.fromkeys(" ".join(text.split()[:5]) for text in reversed(texts))
        return self._write_lines(f"openings_{count}.txt", list(openings)[:count])

    def _write_lines(self, name: str, lines: Iterable[str]) -> str:
        (self.directory / name).write_text("".join(f"{line}\n" for line in lines))
        return str(self.directory / name)


class Products:
    """The matmul FLOPs that a finished run needed at minimum. Each command is a method.

    Attention is excluded, and a prefix that texts share counts once.
    """

    def __init__(self, keys: dict[str, Any], output_directory: Path) -> None:
        self._keys, self._output_directory = keys, output_directory
        self._results = json.loads((output_directory / "results.json").read_text())
        self._source = ModelSource(
            json.loads((output_directory / "config.json").read_text())["model"]["name"]
        )
        architecture = self._source.architecture
        attention = 2 * (architecture.heads + architecture.kv_heads) * architecture.head_width
        self._block_flops = (
            2 * architecture.width * (attention + (2 + architecture.gated_mlp) * architecture.mlp_width)
        )
        self._model_flops, self._prefix_flops = (
            architecture.layers * self._block_flops,
            (architecture.layers // 2 + 1) * self._block_flops,
        )
        self._logit_flops, self._encoder_flops = (
            2 * architecture.width * architecture.vocabulary,
            2 * architecture.width * LATENTS,
        )
        self._encode_flops, self._suffix_flops = (
            self._prefix_flops + self._encoder_flops,
            self._model_flops - self._prefix_flops + self._logit_flops,
        )

    def train(self) -> float:
        return self._keys["train.tokens"] * self._encode_flops

    def harvest(self) -> float:
        return self._keys["train.tokens"] * self._prefix_flops

    def evaluate(self) -> float:
        return self._keys["eval.tokens"] * (self._encode_flops + 2 * self._suffix_flops)

    def find(self) -> float:
        return (
            self._count_unique_tokens(json.loads(line)["text"] for line in self._read_lines("concept"))
            * self._encode_flops
        )

    def browse(self) -> float:
        return self._keys["eval.tokens"] * self._encode_flops

    def steer(self) -> float:
        prompt_token_count, row_count = (
            self._count_unique_tokens(self._read_lines("prompts")),
            len(self._results["generations"]),
        )
        return (
            self.browse()
            + prompt_token_count * self._model_flops
            + row_count * self._keys["length"] * (self._model_flops + self._logit_flops)
        )

    def cross_lingual(self) -> float:
        return (
            self._count_unique_tokens(
                text for line in self._read_lines("pairs")[1:] for text in line.split("\t")
            )
            * self._encode_flops
        )

    def causal_test(self) -> float:
        """Doses take three passes to calibrate, and an ablation starts half way through its prompt."""
        with (self._output_directory / "rows.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        lengths = map(len, self._source.tokenise([row["prompt"] for row in rows]))
        edited_token_count = sum(
            length * (4 if row["dose"] else 0.5) for row, length in zip(rows, lengths, strict=True)
        )
        return (
            self._count_unique_tokens(self._read_lines("prompts")) * (self._encode_flops + self._suffix_flops)
            + edited_token_count * self._suffix_flops
        )

    def control(self) -> float:
        """The clean and backward passes, and the last token at each dose."""
        pairs = [json.loads(line) for line in self._read_lines("task.pairs")]
        total = (
            self._count_unique_tokens(p["source"] for p in pairs) * 2
            + self._count_unique_tokens(p["target"] for p in pairs)
        ) * self._model_flops
        for entry in self._results["selectors"].values():
            suffix_flops = self._model_flops - self._block_flops * min(
                int(site.split(".")[0][1:]) for site in entry["support"]
            )
            doses = {
                *self._results["doses"],
                *(step["dose"] for loop in entry["feedback"] for step in loop["trace"]),
            }
            total += len(pairs) * len(doses) * suffix_flops
        return total

    def layer_scan(self) -> float:
        response_count = sum(
            path.read_text().count("\n") for path in (self._output_directory / "generations").iterdir()
        )
        return response_count * self._keys["scan.length"] * (self._model_flops + self._logit_flops)

    def _read_lines(self, key: str) -> list[str]:
        return Path(self._keys[key]).read_text().splitlines()

    def _count_unique_tokens(self, texts: Iterable[str]) -> int:
        rows = self._source.tokenise(list(texts))
        return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
