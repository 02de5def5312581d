"""Verdicts and effects beside their controls, from `causal_test`."""

from sae_jax.report import judge
from sae_jax.report.causal_figures import draw_figures as draw_figures
from sae_jax.report.causal_figures import format_test_name
from sae_jax.report.causal_method import (
    describe_feature,
    describe_method,
    describe_readout,
    describe_subject,
    get_design,
    get_readout_kind,
    get_unit,
    list_feature_labels,
)
from sae_jax.report.parts import Results, Table, format_feature, format_interval, format_sae, format_value

VERDICTS = {
    "beyond_controls": "BEYOND CONTROLS",
    "opposite_sign": "opposite sign",
    "null": "null",
    "inconclusive": "inconclusive",
}
GLOSSARY = {
    **judge.GLOSSARY,
    "ablation": "Removing a feature's contribution from the model's activations, wherever it fires.",
    "steering": "Adding the feature's direction at every token, at the largest dose that leaves other "
    "predictions nearly unchanged. Its controls are other directions, dosed alike.",
    "movement": "Whether steering a feature raises its own tokens more than the other tested features do.",
    "beyond controls": "It outranks its controls in the planned direction, by more than chance allows.",
    "opposite sign": "It outranks them in the other direction. That is no finding, and needs a new plan.",
    "null": "The interval rules out the smallest effect of interest in both directions: by default 0.1 nats, "
    "or half a judge's point.",
    "inconclusive": "Neither a pass nor a null. The note gives the reason, and what would settle it.",
    "effect": "The change under the tested edit, less the mean change under its controls. One nat is a "
    "factor of 2.7 in probability.",
    "corrected p": "The chance of so high a rank if it were no better than its controls, allowing for the "
    "number of tests.",
    "controls beaten": "The fraction of the controls that moved the readout less in the planned direction.",
    "matched": "Other features that are alike in firing rate, size and context, each ablated where it fires. "
    "This row decides no verdict above.",
    "random features, random directions": "Ablating any other features, or the same activations along random "
    "vectors. They show the damage that any edit does.",
    "KL": "How far an edit moves the whole next-token distribution, per edited token, "
    "on a sample of the prompts.",
}
FIGURE_COLUMNS = ["effect", "95% interval", "corrected p", "controls beaten"]


def build_summary(results: Results) -> list[str]:
    ablations = [test for test in results["tests"] if test["kind"] == "ablation"]
    sentences = [_summarise_ablation(results, test, len(ablations) > 1) for test in ablations]
    if (calibration := results.get("calibration")) and calibration["failure"]:
        return ["The judge failed its calibration, so this test shows nothing."]
    return sentences


def build_tables(results: Results) -> list[Table]:
    tests, labels = results["tests"], list_feature_labels(results)
    names = [*map(format_test_name, tests)]
    notes = [
        f"The readout is {describe_readout(results)}, in {get_unit(results)}. "
        f"Plan {results['plan_hash'][:12]}."
    ]
    if get_design(results) == "each" and len(labels) > 1:
        notes.append("An ablation row has the features' mean effect, and passes if any of them does.")
    verdict_rows = [[name, *_format_figures(test)] for name, test in zip(names, tests, strict=True)]
    columns = {"tested_mean": "tested", "controls_mean": "controls", "uniform_mean": "random features"}
    columns |= {
        "directions_mean": "random directions",
        "tested_kl": "KL, tested",
        "controls_kl": "KL, controls",
    }
    mean_rows = [
        [name, *(format_value(test.get(key), "+.4f") for key in columns)]
        for name, test in zip(names, tests, strict=True)
    ]
    calibration = results.get("calibration")
    tables = [
        *(judge.build_failure_tables(calibration) if "calibration" in results else []),
        Table(
            "Verdicts",
            ["test", "verdict", *FIGURE_COLUMNS],
            verdict_rows,
            notes + format_reasons(tests, names),
        ),
        *_build_feature_tables(results),
        *_build_matched_tables(results),
        *([judge.build_calibration_table(calibration)] if calibration else []),
    ]
    if left_out := results["left_out"]:
        tables.append(
            Table("Not tested", ["feature", "reason"], [*left_out.items()], detail=len(left_out) > 5)
        )
    if balance := results["balance"]:
        rows = [[covariate, f"{difference:+.2f}"] for covariate, difference in balance.items()]
        note = (
            f"Features less their matched controls. The limit is {results['settings']['balance']} deviations."
        )
        tables.append(Table("Balance", ["covariate", "difference"], rows, [note], detail=True))
    return [
        *tables,
        Table(
            "The specific change beside generic damage", ["test", *columns.values()], mean_rows, detail=True
        ),
        Table("Method", [], [], [describe_method(results)], detail=True),
    ]


def get_unused_settings(results: Results) -> list[str]:
    kind, design = get_readout_kind(results), get_design(results)
    is_unused = {
        ("judge.", "length"): kind != "judge",
        ("add_space",): kind != "answer",
        ("sharing.",): len({test["language"] for test in results["tests"]}) == 1,
        ("test.doses", "test.kl_budget"): not results["settings"]["steering_prompts"],
        ("features", "test.features", "test.balance", "test.correlation", "test.ablate_jointly"): design
        == "vector",
    }
    return [key for keys, is_hidden in is_unused.items() if is_hidden for key in keys]


def format_reasons(tests: list[Results], names: list[str]) -> list[str]:
    """Return one note per distinct `reason`, which the results of earlier releases lack."""
    names_by_reason: dict[str, list[str]] = {}
    for test, name in zip(tests, names, strict=True):
        if reason := test.get("reason"):
            names_by_reason.setdefault(reason, []).append(name)
    return [
        f"{'Every test' if len(group) == len(tests) > 1 else '; '.join(group)}: {reason}."
        for reason, group in names_by_reason.items()
    ]


def _summarise_ablation(results: Results, test: Results, names_language: bool) -> str:
    """Of a few features, describe the one with the strongest evidence."""
    subject, unit, others = describe_subject(results), get_unit(results), ""
    features = [item for item in results.get("feature_results", ()) if item["language"] == test["language"]]
    if get_design(results) == "each" and len(features) > 1:
        matching = [item for item in features if item["verdict"] == test["verdict"]]
        others = f" Of the {len(features)} features tested, {len(matching)} got this verdict."
        test = min(matching, key=lambda item: (item["p"], -abs(item["effect"])))
        subject = describe_feature(results, test)
    change = test["tested_mean"]
    verb = f"{'lowers' if change < 0 else 'raises'} {describe_readout(results)} by {abs(change):.2g} {unit}"
    verb += " on average" * (len(test["by_feature"]["tested"]) > 1)
    opening = f"In {test['language']}, ablating" if names_language else "Ablating"
    if "reference_score" in test:
        comparison = (
            f"They beat {test['score']:.0%} of their controls, and {test['reference_count']} random "
            f"features beat {test['reference_score']:.0%} of theirs"
        )
    elif "control_means" in test:
        sign = -1 if change < 0 else 1
        count = sum(sign * mean >= sign * change for mean in test["control_means"])
        comparison = f"{count or 'None'} of its {len(test['control_means'])} controls did as much"
    else:
        comparison = f"Its controls change it by {test['controls_mean']:+.2g}"
    conclusion = {
        "beyond_controls": ", so the effect is beyond controls" + ", though small" * bool(test.get("reason")),
        "opposite_sign": ", against the planned direction, which is a lead and no finding",
        "null": ", so the result is null: it does no more than its controls",
        "inconclusive": ", so the test is inconclusive",
    }[test["verdict"]]
    return f"{opening} {subject} {verb if change else 'changes nothing'}. {comparison}{conclusion}.{others}"


def _build_feature_tables(results: Results) -> list[Table]:
    design, items = get_design(results), results.get("feature_results")
    if design == "vector":
        return []
    if not items:
        rows = [[format_feature(label), format_sae(results, label)] for label in list_feature_labels(results)]
        return [Table("Features", ["feature", "layer"], rows)]
    has_languages = len({item["language"] for item in items}) > 1
    names = [format_feature(item) + f", {item['language']}" * has_languages for item in items]
    rows = [
        [name, format_sae(results, item), *_format_figures(item)]
        for name, item in zip(names, items, strict=True)
    ]
    header = ["feature", "layer", "verdict", *FIGURE_COLUMNS]
    if design == "set":
        # A set's features have no verdict or p of their own.
        header, *rows = ([*row[:2], *row[3:5], row[6]] for row in [header, *rows])
    notes = ["A feature is shown with the tokens on which it fires most."]
    notes += format_reasons(items, names) if len(results["features"]) > 1 else []
    return [Table("Ablation of each feature", header, rows, notes, detail=design == "set")]


def _build_matched_tables(results: Results) -> list[Table]:
    if not (tests := results.get("matched_control_tests")):
        return []
    title = "Against matched features"
    if tests[0]["effect"] is None:
        return [Table(title, [], [], [f"Not measured: {tests[0]['reason']}."])]
    names = [*map(format_test_name, tests)]
    notes = format_reasons(tests, names)
    if unmatched := results["unmatched"]:
        notes.append(f"Left out of this row, having no match: {', '.join(map(format_feature, unmatched))}.")
    rows = [[name, *_format_figures(test)] for name, test in zip(names, tests, strict=True)]
    return [Table(title, ["test", "verdict", *FIGURE_COLUMNS], rows, notes)]


def _format_figures(test: Results) -> list[str]:
    return [
        VERDICTS.get(test["verdict"], ""),
        f"{test['effect']:+.3f}",
        format_interval(test["interval"], "+.3f"),
        format_value(test["p"], ".2g"),
        f"{test['controls_beaten']:.0%}",
    ]
