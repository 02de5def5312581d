import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.special
from tiny import arguments, documents, results, run, write_weights
from transformers import LlamaConfig

import sae_jax
from sae_jax import cli
from sae_jax.config.control import DOSES, AxesConfig, ControlConfig, FitConfig, TaskConfig
from sae_jax.config.loading import build_config
from sae_jax.control.selectors import select
from sae_jax.control.sparse import axes, passes
from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.sparse.intervention import InterventionSite
from sae_jax.control.sparse.scorecard import Scorer
from sae_jax.control.sparse.study import evaluate_control, resolve_control_defaults
from sae_jax.control.tasks import load_task
from sae_jax.control.tasks.batch import Pair, Task, tokenise_task
from sae_jax.errors import UserError
from sae_jax.models.hooks import Component, Patch, Record, Sites
from sae_jax.report.control import build_summary, build_tables
from sae_jax.report.page import render_text

CANDIDATE_KINDS = ("heads", "attn_out", "mlp_out", "resid_post")
TEXTS = [f"{text[: 5 + index % 4]}." for index, text in enumerate(documents(40, "abcdefgh", seed=4))]


def iterate_pair_records(count=16, **changes):
    """Pairs of uneven length that differ in their second token, and whose answers take no space."""
    for index, text in enumerate(TEXTS[:count]):
        pair = {
            "source": f"as{text}\n",
            "target": f"a{'tuvw'[index % 4]}{text}\n",
            "answer": "x",
            "foil": "y",
        }
        row = {**pair, "positions": {"S": 1, "T": 3}, "split": ("fit", "test")[index % 2]}
        yield {**row, **changes} if index == 2 else row


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def task_file(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("task") / "pairs.jsonl", iterate_pair_records())


@pytest.fixture(scope="module")
def keys(study_model, task_file):
    (task_file.parent / "others.txt").write_text("\n".join(TEXTS[30:]))
    files = {"task.pairs": task_file, "task.off_target": task_file.parent / "others.txt"}
    return {"model.name": study_model, **files, "fit.budget": 3, "axes.random_supports": 3}


@pytest.fixture(scope="module")
def experiment(lens, keys):
    config = TaskConfig(pairs=str(keys["task.pairs"]), off_target=str(keys["task.off_target"]))
    return Experiment(lens.model, load_task(config, lens.model.source), CANDIDATE_KINDS, lens.saes)


@pytest.fixture(scope="module")
def linear_setup(tmp_path_factory):
    """A linear model: identity norms, no MLP, and one block that averages the tokens.

    Only heads 1 and 3 reach x - y.
    """
    directory, rng = tmp_path_factory.mktemp("linear"), np.random.default_rng(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, vocab_size=257, max_position_embeddings=64, rms_norm_eps=1e12)
    embedding, unembedding = rng.standard_normal((2, 257, 32), np.float32)
    x, y = (ord(letter) - ord("!") for letter in "xy")
    unembedding[y] = unembedding[x] + rng.standard_normal(32) * np.repeat([0, 1, 0, 1], 8)
    tensors = {f"layers.0.self_attn.{name}_proj.weight": np.eye(32) for name in "vo"}
    tensors |= {"embed_tokens.weight": embedding, "lm_head.weight": unembedding}
    write_weights(
        directory, config, lambda name, shape: tensors.get(name, np.full(shape, 1e6 * ("norm" in name)))
    )
    model = sae_jax.load_model(directory, "float32")
    letters = zip("abcdefghijkl", "ABCDEFGHIJKL", strict=True)
    pairs = [Pair(f"{s}\n", f"{t}\n", [["x"], ["y"]], n >= 6) for n, (s, t) in enumerate(letters)]

    def compute_final_hidden(texts):
        vectors = embedding[model.source.tokenise(texts)].astype(np.float64)
        return vectors[:, 1] + vectors.mean(1)

    return (
        Experiment(model, Task(pairs, ["m\n", "n\n"])),
        compute_final_hidden,
        unembedding,
        unembedding[x] - unembedding[y],
    )


@pytest.mark.parametrize("selector", ["driver_omp", "relinearised"])
def test_planted_support_is_recovered(linear_setup, selector):
    experiment = linear_setup[0]
    fit = select(
        selector, experiment.problem(FitConfig(ridge=0, budget=8 if selector == "driver_omp" else 2))
    )
    assert {experiment.means.get_name(candidate) for candidate in fit.support} == {"L0.H1.END", "L0.H3.END"}
    np.testing.assert_allclose(fit.beta, 1, atol=1e-4)


def test_linear_model_axes_match_closed_form(linear_setup):
    experiment, compute_final_hidden, unembedding, readout = linear_setup
    source, target = (
        compute_final_hidden([getattr(p, side) for p in experiment.task.pairs])
        for side in ("source", "target")
    )
    gap, start = (target - source) @ readout, (source @ readout)[:6].mean()
    mean_gap = gap[:6].mean()
    config = AxesConfig(
        gain=0.625 / mean_gap,
        tolerance=0.1 * abs(mean_gap),
        targets=(start + mean_gap, start),
        random_supports=0,
    )
    # Heads 1 and 3 carry the whole gap, so at strength 0.8 the readout moves 0.8 of `mean_gap`.
    entry = Scorer(experiment, FitConfig(ridge=0), config).score(Fit([1, 3], np.array([0.8, 0.8])))

    tolerance = {"rel": 1e-3, "abs": 1e-4}
    assert (entry["reachability"], entry["held_out_reachability"]) == pytest.approx((0.2, 0.2), **tolerance)
    assert entry["conditions"]["fixed_pair"]["reachability"]["interval"] == pytest.approx(
        [0.2, 0.2], **tolerance
    )
    assert entry["reversal"] == pytest.approx(4, **tolerance)
    assert entry["progress"] == pytest.approx(0.8 * np.array(DOSES), **tolerance)
    assert entry["spearman"] == pytest.approx(1)
    # Each update halves the error, so the fourth is the first within a tenth.
    feedback, baseline_feedback = entry["feedback"]
    assert (feedback["dose"], feedback["error"]) == pytest.approx(
        (15 / 16 / 0.8, abs(mean_gap) / 16), **tolerance
    )
    assert (len(feedback["trace"]), feedback["hit_at_dose_0"], baseline_feedback["hit_at_dose_0"]) == (
        5,
        False,
        True,
    )
    expected = {"refit": 1, "fixed_pair": 0.8, "frozen": 0.8 * mean_gap / gap[6:].mean()}
    assert entry["recovery"] == pytest.approx(expected, **tolerance)

    directions = (target - source)[:6] * np.repeat([0, 1, 0, 1], 8)
    before, after = (
        scipy.special.softmax(
            (compute_final_hidden(["m\n", "n\n"]) + dose * directions.mean(0)) @ unembedding.T, 1
        )
        for dose in (0, 0.8)
    )
    assert entry["off_target_kl"] == pytest.approx(scipy.special.rel_entr(before, after).sum(1), **tolerance)
    energy = 0.64 * (np.square(directions).sum() + 2 * np.square(directions.mean(0)).sum()) / 8
    assert entry["energy"] == pytest.approx(energy, **tolerance)


def test_report_states_the_patch_its_limits_and_a_failed_task(linear_setup):
    experiment = linear_setup[0]
    keys = {"model.name": "given", "task.pairs": "given", "fit.budget": 2, "fit.ridge": 0}
    config = resolve_control_defaults(build_config(ControlConfig, {**keys, "axes.reversal": 2.5}), [])
    report, _ = evaluate_control(experiment.model, experiment.task, config)
    for side, accuracy in (("source", 1.0), ("target", 0.0)):
        report["accuracy"][side] = {"value": accuracy, "interval": [accuracy] * 2}
    failure, finding = build_summary(report)
    assert failure.startswith("The unpatched model fails this task")
    assert "0% of target prompts, where chance is 50%" in failure
    assert finding.startswith("Patching 2 attention heads closes 100% of the gap")
    report["accuracy"]["target"] = report["accuracy"]["source"]
    assert build_summary(report)[0] == finding

    scorecard, sites, example, *_ = build_tables(report)
    assert all(limit for _, verdict, *_, limit in scorecard.rows if verdict in ("pass", "fail"))
    assert scorecard.rows[1][-1] == "≥ 2.5"
    assert sorted(sites.rows) == [["layer 0, head 1", "END", "+1"], ["layer 0, head 3", "END", "+1"]]
    source, target, patched = example.rows
    assert (source[1], target[1], patched[2]) == ('"g\\n"', '"G\\n"', target[2])


def test_non_finite_metric_is_null_with_reason(linear_setup):
    ones = np.ones((3, 1))
    assert axes.measure_reversal(0 * ones, ones, 0 * ones)["value"] == np.inf
    assert np.isnan(axes.measure_reversal(ones, ones, ones)["value"])
    entry = Scorer(linear_setup[0], config=AxesConfig(random_supports=0)).score(Fit([0], np.zeros(1)))
    assert (entry["spearman"], entry["null_reasons"]["spearman"]) == (None, "undefined")
    assert entry["verdicts"]["dose_response"] == "fail"
    json.dumps(entry, allow_nan=False)


def compute_reference_readouts(experiment, names, beta):
    """Run one full forward pass for each fitting pair, with directions read by `Record`."""
    decoder, sae, readouts = experiment.model.decoder, experiment._saes[0], []
    architecture, ((x, y),) = decoder.architecture, experiment.model.source.tokenise(["xy"])

    @jax.jit
    def run_forward(tokens, hooks):
        stream, hooks = decoder.run(decoder.embed(tokens), hooks)
        return decoder.compute_logits(stream.hidden)[0], hooks

    for pair in (pair for pair in experiment.task.pairs if not pair.held_out):
        ids = experiment.model.source.tokenise([pair.source, pair.target])
        source, target = (np.pad(row, (0, 16 - len(row)))[None] for row in ids)
        records = tuple(
            Record.at(architecture, range(3), (1, 16), component) for component in list(Component)[:5]
        )
        before, after = (run_forward(tokens, records)[1] for tokens in (source, target))
        sites, vectors = [], []
        for layer, part, position_name in (name[1:].split(".") for name in names):
            component = Component[{"H": "HEADS", "F": "RESID_POST"}.get(part[0], part.upper())]
            position = pair.positions.get(position_name, len(ids[0]) - 1)
            a, b = (recorded[component].values[int(layer), 0, position] for recorded in (before, after))
            if part[0] == "F":
                a, b = (
                    sae.encode(v).dense(256)[int(part[1:])] * sae.weights.decoder[int(part[1:])]
                    for v in (a, b)
                )
            sites.append((int(layer), component, int(part[1:]) if part[0] == "H" else -1, position))
            vectors.append(b - a)
        patch = Patch(
            Sites.at(architecture, *zip(*sites, strict=True)), (beta[:, None] * np.array(vectors))[:, None]
        )
        logits = run_forward(source, (patch,))[0][len(ids[0]) - 1]
        readouts.append(logits[x] - logits[y])
    return np.array(readouts)


@pytest.mark.slow
def test_batched_passes_and_dictionary_match_reference(experiment):
    trial, rng, get_name = experiment.fitting, np.random.default_rng(0), experiment.means.get_name
    end_candidates = [
        index
        for index in range(len(experiment.means.sites))
        if experiment.means.get_position_name(index) == "END"
    ]
    supports = [
        rng.choice(pool, 9, replace=False).tolist()
        for pool in (63, len(experiment.means.sites), end_candidates)
    ]
    fits = [Fit(support, rng.standard_normal(9)) for support in supports]
    assert any(".F" in get_name(index) for index in supports[1])
    for fit, shift in zip(fits, trial.compute_readout_changes(fits), strict=True):
        support_names = [get_name(candidate) for candidate in fit.support]
        np.testing.assert_allclose(
            (trial.source + shift)[:, 0],
            compute_reference_readouts(experiment, support_names, fit.beta),
            atol=1e-4,
        )
        linearised_shift, dictionary = trial.linearise_at(fit)
        np.testing.assert_allclose(linearised_shift, shift, atol=1e-4)
        above, below = trial.compute_readout_changes([fit.scale_strengths(1.01), fit.scale_strengths(0.99)])
        np.testing.assert_allclose(
            dictionary[:, fit.support] @ fit.beta, (above - below)[:, 0] / 0.02, atol=2e-3
        )


@pytest.mark.slow
def test_features_of_two_saes_at_one_layer_are_distinct_candidates(experiment, lens):
    (sae,) = lens.saes
    reversed_rows = {
        name: getattr(sae.weights, name)[::-1] for name in ("encoder", "encoder_bias", "decoder")
    }
    reversed_sae = dataclasses.replace(
        sae, weights=sae.weights.replace(**reversed_rows), reference_codes=None
    )
    both = Experiment(lens.model, experiment.task, CANDIDATE_KINDS, [sae, reversed_sae])
    names = [both.means.get_name(index) for index in range(len(both.means.sites))]
    assert len(set(names)) == len(names)
    first = next(index for index, name in enumerate(names) if "SAE0" in name and name.endswith(".S"))
    second = names.index(f"L1.SAE1:F{sae.latent_count - 1 - both.means.get_feature(first)[1]}.S")
    changes = both.fitting.compute_readout_changes([Fit([index], np.ones(1)) for index in (first, second)])
    assert changes.any()
    np.testing.assert_allclose(*changes, atol=1e-5)
    tokens = both.find_top_tokens(first, 3)
    assert tokens == both.find_top_tokens(second, 3)
    assert tokens
    assert set(tokens) <= set("stuvw")


@pytest.mark.slow
def test_doses_and_supports_do_not_recompile(experiment):
    rng, problem = np.random.default_rng(1), experiment.problem()
    experiment.fitting.compute_readout_changes([Fit([0], np.ones(1)), Fit([1], np.ones(1))])
    cache_size = passes.run_scored_passes._cache_size()
    experiment.fitting.compute_readout_changes(
        [problem.sample_random_fit(size, rng).scale_strengths(dose) for size in (1, 8) for dose in DOSES]
    )
    assert passes.run_scored_passes._cache_size() == cache_size


@pytest.mark.slow
def test_constrained_fit_bounds_energy_and_reduces_off_target_kl(experiment):
    constrained_problem = experiment.problem(FitConfig(constrained=True, ridge=1e-4, energy=0.01))
    for name in ("driver_omp", "coverage_driver", "relinearised"):
        assert 0.0099 < constrained_problem.compute_energy(select(name, constrained_problem)) <= 0.01
    fit = Fit([0, 15, 27, 1], np.array([0.02, -0.03, 0.02, 0.03]))
    quadratic = fit.beta @ experiment.off_target.compute_curvature(fit.support) @ fit.beta / 2
    assert experiment.off_target.compute_kl([fit]).mean() == pytest.approx(quadratic, rel=0.02)

    problems = [
        experiment.problem(FitConfig(ridge=0.01, off_target_weight=weight)) for weight in (0, 10, 1000)
    ]
    fits = [problem.refit([0, 15, 27, 42]) for problem in problems]
    assert np.all(np.diff(experiment.off_target.compute_kl(fits).mean(1)) < 0)
    assert np.all(np.diff([np.linalg.norm(problems[0].compute_residual(fit)) for fit in fits]) > 0)


@pytest.mark.slow
def test_saved_intervention_applies_in_generation(keys, lens, tmp_path):
    overrides = {
        "selectors": "('relinearised','top_k')",
        "candidates": "heads,resid_post",
        "fit.ridge": 0.001,
    }
    assert cli.main(arguments("control", {**keys, **overrides}, tmp_path)) == 0
    relinearised, top_k = results(tmp_path)["selectors"].values()
    assert relinearised["reachability"] < top_k["reachability"]
    assert relinearised["random_supports"]["fixed_pair"]["reachability"]["beaten"] == 3

    saved = sae_jax.load_intervention(tmp_path / "interventions/top_k.json")
    assert [(site.name, site.strength) for site in saved.sites] == list(
        zip(top_k["support"], top_k["beta"], strict=True)
    )
    site = {
        "layer": 1,
        "component": "resid_post",
        "head": -1,
        "beta": 2.0,
        "direction": [9.0] * 32,
    }
    sites = [InterventionSite(name="", **{**site, "place": position_name}) for position_name in ("END", "S")]
    (text,) = saved.model_copy(update={"sites": sites}).generate(lens.model, "abc", length=3)
    decoder, (tokens,) = lens.model.decoder, lens.model.source.tokenise(["abc"])
    patch = Patch(Sites.at(decoder.architecture, [1] * 3, position=[2, 3, 4]), np.full((3, 1, 32), 18.0))
    for _ in range(3):
        hidden = decoder.run(decoder.embed(np.array([tokens + [0] * (6 - len(tokens))])), (patch,))[0].hidden
        tokens.append(int(decoder.compute_logits(hidden)[0, len(tokens) - 1].argmax()))
    assert text == lens.model.source.decode_generation(tokens[3:])


@pytest.mark.slow
@pytest.mark.parametrize("every_token", [False, True])
def test_user_features_and_equivalent_vectors_score_equally(keys, study_keys, lens, tmp_path, every_token):
    np.save(tmp_path / "v.npy", lens.saes[0].weights.decoder[[3, 9]])
    keys = {**keys, "layer": 1, "own.every_token": every_token}
    features = run("control", {**keys, "saes": study_keys["saes"], "own.features": "(3,9)"}, tmp_path / "f")
    ((name, fitted),) = features["selectors"].items()
    assert (name, fitted["support"][0]) == ("own", f"L1.F3.{'ALL' if every_token else 'END'}")
    assert fitted["reachability"] < 1
    vector_report = run(
        "control", {**keys, "own.vector": tmp_path / "v.npy", "own.strengths": fitted["beta"]}, tmp_path / "v"
    )
    for key in ("reachability", "reversal", "off_target_kl", "recovery"):
        assert vector_report["selectors"]["own"][key] == pytest.approx(fitted[key])
    assert "Patching 2 SAE features" in render_text("control", features)
    assert "layer 1, vector 1" in render_text("control", vector_report)
    assert fitted["recovery"]["frozen"] == pytest.approx(fitted["recovery"]["fixed_pair"])


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"source": "abcdefghijklmnop\n"}, "positions do not align"),
        ({"answer": "xyz"}, "'xyz' is 3 tokens"),
        ({"foil": "x"}, "readouts do not differ"),
        ({"source": "abcde\n", "target": "abcde\n"}, "readouts do not differ"),
        ({"positions": {"S": 1, "T": 99}}, "T is 99"),
        ({"positions": {"S": 1, "T": 2, "END": 2}}, "END is 2"),
        ({"positions": {"S": 1}}, "the same positions"),
        ({"positions": [1]}, "positions must be like"),
        ({"split": "dev"}, "must be fit or test"),
        ({"answer": None}, "has no answer"),
    ],
)
def test_invalid_pair_error_names_line(keys, tmp_path, capsys, changes, expected_message):
    path = write_records(tmp_path / "bad.jsonl", iterate_pair_records(**changes))
    assert cli.main(arguments("control", {**keys, "task.pairs": path}, tmp_path / "out")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert "line 3" in line


def test_unaligned_csv_pairs_load_without_split_overlap(lens, tmp_path):
    lines = [
        "My task",
        "",
        "Source;Target;Answer;Foil;Split",
        "a;bcd ;!;?;Fit",
        "efg;h;!;?;TEST",
        "a;bcd;!;?;test",
    ]
    (tmp_path / "pairs.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    task = load_task(TaskConfig(pairs=str(tmp_path / "pairs.csv")), lens.model.source)
    prompt_batch = tokenise_task(task, lens.model.source)
    assert (task.dropped_count, prompt_batch.position_names) == (1, ["END"])
    assert [
        prompts.slot_positions.tolist() for prompts in (*prompt_batch.fitting, *prompt_batch.held_out)
    ] == [
        [[0]],
        [[2]],
        [[2]],
        [[0]],
    ]


def test_multiple_choice_source_swaps_answer_and_foil(lens, tmp_path):
    questions = [{"question": f"q{n}", "choices": list("wxyz"), "answer": n % 4} for n in range(8)]
    config = TaskConfig(
        name="multiple_choice", count=4, data=str(write_records(tmp_path / "q.jsonl", questions))
    )
    pairs = load_task(config, lens.model.source).pairs
    assert len({pair.target for pair in pairs}) == 8
    for pair in pairs:
        correct_option = "wxyz"[int(pair.target[11]) % 4]
        assert f"{pair.options[0][0]}. {correct_option}" in pair.target
        assert f"{pair.options[1][0]}. {correct_option}" in pair.source
    with pytest.raises(UserError, match="has 8 pairs"):
        load_task(dataclasses.replace(config, count=5), lens.model.source)
