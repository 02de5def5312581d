"""One long prompt must not set the padded length of the others, and batching must not change a result."""

import dataclasses

import jax
import numpy as np
import pytest
from tiny import documents

from sae_jax.control import responses
from sae_jax.control.sparse import passes
from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.tasks import batch as task_batch
from sae_jax.control.tasks.batch import Pair, Task
from sae_jax.models import batching, generation
from sae_jax.models.hooks import Site
from sae_jax.probing.steering import Steer, steered_texts
from sae_jax.runtime.execution import CPU_EXECUTION_CONFIG

SHORT_PROMPTS = [text[: 3 + index % 3] for index, text in enumerate(documents(11, "abcdefgh", seed=2))]
PROMPTS = [*SHORT_PROMPTS[:4], "abc defg " * 6, *SHORT_PROMPTS[4:]]
FEATURE, AMOUNTS, LENGTH = 5, [0.0, 40.0], 4


def record_masks(monkeypatch, module, function_name, get_mask):
    """Return a list that receives the mask of real tokens from each call of the compiled function."""
    function, masks = getattr(module, function_name), []

    def call_and_record(*args):
        masks.append(np.asarray(get_mask(*args)))
        return function(*args)

    monkeypatch.setattr(module, function_name, call_and_record)
    return masks


def assert_bounded_padding(masks):
    assert masks
    assert all(mask.shape[1] <= max(2 * mask.sum(1).min(), 32) for mask in masks)


def sample_texts(lens, prompts):
    rows = lens.model.source.prompt_rows(prompts, chat=False)
    return steered_texts(lens, FEATURE, AMOUNTS, rows, LENGTH, temperature=1.0, seed=7)


def build_task():
    pairs = [
        Pair(f"as{text}\n", f"at{text}\n", [["x"], ["y"]], held_out=index % 3 == 2, positions={"S": 1})
        for index, text in enumerate(PROMPTS)
    ]
    return Task(pairs, PROMPTS)


@pytest.mark.slow
def test_steer_bounds_padding_and_matches_single_batch(lens, monkeypatch):
    model, keys = lens.model, jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(7), np.arange(12))
    expected = []
    for amount in AMOUNTS:
        hook = Steer(1, amount * lens.saes[0].weights.decoder[FEATURE][None])
        tokens = generation.generate(model.decoder, *model.tokens(PROMPTS), keys, LENGTH, 1.0, (hook,))
        expected.append([model.source.decode_generation(row) for row in tokens.tolist()])
    assert expected[0] != expected[1]

    masks = record_masks(monkeypatch, generation, "generate", lambda decoder, tokens, mask, *_: mask)
    assert sample_texts(lens, PROMPTS) == [list(texts) for texts in zip(*expected, strict=True)]
    assert_bounded_padding(masks)


@pytest.mark.slow
def test_samples_are_independent_of_batch_and_token_budget(lens, monkeypatch):
    masks = record_masks(monkeypatch, generation, "generate", lambda decoder, tokens, mask, *_: mask)
    expected = sample_texts(lens, PROMPTS)
    assert sample_texts(lens, PROMPTS[:1]) == expected[:1]
    # Equal shapes give equal rounding, which a model of this size would not reveal in its samples.
    assert masks[-1].shape == masks[0].shape

    execution = dataclasses.replace(CPU_EXECUTION_CONFIG, sampling_token_count=100)
    monkeypatch.setattr(generation, "get_execution_config", lambda: execution)
    assert sample_texts(lens, PROMPTS) == expected
    assert max(mask.size for mask in masks[3:]) <= 100


@pytest.mark.slow
def test_writer_bounds_padding_and_matches_reference_nll(lens, monkeypatch):
    model, writer = lens.model, responses.Writer(lens.model, PROMPTS, LENGTH)
    masks = record_masks(monkeypatch, responses, "_compute_token_nll", lambda decoder, tokens, mask, _: mask)
    texts = [text[:LENGTH] for text in documents(12, "stuvwxyz")]
    tokens = np.array(model.source.tokenise(texts))
    logits = model.logits([prompt + text[:-1] for prompt, text in zip(PROMPTS, texts, strict=True)])
    log_probabilities = np.asarray(jax.nn.log_softmax(logits[:, -LENGTH:]))
    expected = -np.take_along_axis(log_probabilities, tokens[..., None], -1).mean((1, 2))
    np.testing.assert_allclose(writer.compute_mean_nll(tokens[None])[0], expected, atol=1e-4)
    assert_bounded_padding(masks)

    masks = record_masks(monkeypatch, generation, "generate", lambda decoder, tokens, mask, *_: mask)
    assert writer.steered(Site(1), np.eye(2, 32)).shape == (2, 12, LENGTH)
    assert_bounded_padding(masks)


@pytest.mark.slow
def test_control_bounds_padding(lens, monkeypatch):
    # Padded to the longest, the task has 2,016 tokens.
    monkeypatch.setattr(task_batch, "MAX_TOKEN_COUNT", 500)
    masks = record_masks(monkeypatch, passes, "run_clean_pass", lambda decoder, chunk, *_: chunk.mask)
    assert Experiment(lens.model, build_task()).off_target.prompt_count == len(PROMPTS)
    assert_bounded_padding(masks)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_control_results_are_invariant_to_bucketing(lens, monkeypatch):
    def compute_measurements():
        experiment = Experiment(lens.model, build_task())
        fit, trial = Fit([0, 2, 10], np.array([1.0, -2.0, 3.0])), experiment.fitting
        return [
            trial.gap,
            trial.dictionary,
            trial.compute_readout_changes([fit]),
            experiment.held_out.compute_readout_changes([fit]),
        ]

    bucketed = compute_measurements()
    monkeypatch.setattr(batching, "MIN_BUCKET_LENGTH", 64)
    for actual, expected in zip(bucketed, compute_measurements(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("extra_length", [0, 31])
def test_batches_cover_each_row_once_in_few_shapes(extra_length):
    lengths = np.exp(np.random.default_rng(0).uniform(0, np.log(2048), 500)).astype(int)
    padded_lengths = batching.compute_padded_lengths([[0] * length for length in lengths], extra_length)
    assert np.all(padded_lengths >= lengths)
    assert np.all(padded_lengths + extra_length <= np.maximum(2 * (lengths + extra_length), 32))

    batches = list(batching.plan_batches(padded_lengths, lambda _, length: 1024 // length))
    indices = np.concatenate([batch.indices[: batch.row_count] for batch in batches])
    assert sorted(indices) == list(range(500))
    assert all(np.all(padded_lengths[batch.indices] == batch.padded_length) for batch in batches)
    assert len({(len(batch.indices), batch.padded_length) for batch in batches}) <= 7
