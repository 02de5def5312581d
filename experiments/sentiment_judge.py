"""A classifier as a judge, with PyTorch: --config.judge.function=experiments/sentiment_judge.py:judge"""

import functools
from typing import Any

from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@functools.cache
def _load_classifier() -> Any:
    return pipeline("text-classification", MODEL, top_k=None, truncation=True, batch_size=32)


def judge(prompts: list[str], responses: list[str]) -> list[float]:
    """1 plus 4 times the probability that the response alone is positive."""
    order = sorted(range(len(responses)), key=lambda index: len(responses[index]))
    scores = [0.0] * len(responses)
    for index, labels in zip(order, _load_classifier()([responses[index] for index in order]), strict=True):
        scores[index] = 1 + 4 * next(entry["score"] for entry in labels if entry["label"] == "POSITIVE")
    return scores
