"""The summary and tables of `control`. Its figures are in `control_figures`."""

import collections

from sae_jax.report.control_figures import draw_figures
from sae_jax.report.parts import (
    Results,
    Table,
    format_count,
    format_feature,
    format_interval,
    format_sae,
    format_value,
    quote_text,
)

__all__ = ["GLOSSARY", "build_summary", "build_tables", "draw_figures", "get_unused_settings"]

GLOSSARY = {
    "reachability": "The fraction of the gap between the source's and the target's readouts that remains "
    "under the patch. 0 is perfect, and 1 equals no patch.",
    "reversal": "The negated patch is applied to the target prompt. This is its distance from its own "
    "readout, divided by its distance from the source's.",
    "dose response": "Spearman's correlation between the dose, which multiplies all strengths, and the "
    "progress towards the target.",
    "feedback": "How many target readouts a proportional loop on the dose reaches. Targets that are met "
    "with no patch are left out.",
    "off-target KL": "How much the saved intervention changes the next-token distribution of unrelated "
    "prompts, in nats. Only sites at END or ALL act there.",
    "reuse": "The fraction of the mean gap that the patch closes on held-out pairs. 1 closes it exactly.",
    "certificate": "Reachability, mean off-target KL and energy, the patch's mean squared norm, all within "
    "their limits at once.",
    "strength": "The multiple of the site's direction that is added. A selector's direction is the target's "
    "activation less the source's.",
    "position": "The token at which the site is patched. END is the last one, and ALL is every one.",
    "readout": "The logit of the target's answer less that of the source's, averaged if there are several.",
    "accuracy": "How often the unpatched model prefers a prompt's own answer among the options.",
    "fixed pair": "The fitted strengths, with each held-out pair's own directions. It needs the target.",
    "frozen": "The fitted strengths, with the fitting pairs' mean directions: the saved intervention.",
    "refit": "The same sites, with their strengths fitted again on the held-out pairs.",
    "random": "The mean over random sets of as many sites, with strengths fitted by ridge regression.",
}
MEASURE_NAMES = {
    "reachability": "reachability",
    "reversal": "reversal",
    "recovery": "reuse",
    "off_target_kl": "off-target KL",
}
AXIS_NAMES = {
    "reachability": "reachability",
    "reversal": "reversal",
    "dose_response": "dose response",
    "feedback": "feedback",
    "off_target_mean": "off-target KL",
}
COMPONENT_NAMES = {"attn_out": "attention output", "mlp_out": "MLP output", "resid_post": "residual stream"}


def build_summary(results: Results) -> list[str]:
    name = _select_best_selector(results)
    entry, selector_count = results["selectors"][name], len(results["selectors"])
    held_out, verdicts = entry["conditions"]["fixed_pair"]["recovery"], entry["verdicts"]
    subject = f"Patching {_count_sites(entry)}"
    subject += f" ({name}, the best of {selector_count} selectors)" * (selector_count > 1 and name != "own")
    subject += " misses the targets: it" * (verdicts["reachability"] != "pass")
    finding = (
        f"{subject} {_describe_recovery(held_out)} between source and target prompts, on "
        f"{format_count(results['pairs']['held_out'], 'held-out pair')} "
        f"(95% interval: {_format_bounds(held_out, '.0%')} closed)."
    )
    if failure := _describe_task_failure(results):
        return [failure, finding]
    failed = [label for axis, label in AXIS_NAMES.items() if verdicts[axis] == "fail"]
    passed_count = sum(verdicts[axis] == "pass" for axis in AXIS_NAMES)
    outcome = f"It passes {passed_count} of {passed_count + len(failed)} axes"
    outcome += f" (failed: {', '.join(failed)})" * bool(failed and passed_count)
    frozen = _describe_recovery(entry["conditions"]["frozen"]["recovery"])
    return [finding, f"{outcome}, and the saved intervention, which needs no target prompt, {frozen}."]


def build_tables(results: Results) -> list[Table]:
    best_name = _select_best_selector(results)
    names = sorted(results["selectors"], key=lambda name: name != best_name)
    return [
        *(_build_scorecard(results, name) for name in names),
        *(_build_site_table(results, name, detail=name != best_name) for name in names),
        *([_build_example_table(results, names)] if "example" in results else []),
        _build_unpatched_table(results),
        *(_build_condition_table(results, name) for name in names),
        _build_fitting_table(results, names),
    ]


def get_unused_settings(results: Results) -> list[str]:
    return [] if "own" in results["selectors"] else ["own."]


def _select_best_selector(results: Results) -> str:
    """Return `own` if the user gave directions, and else the selector of lowest held-out reachability."""

    def get_sort_key(name: str) -> tuple[bool, float]:
        reachability = results["selectors"][name]["held_out_reachability"]
        return name != "own", float("inf") if reachability is None else reachability

    return min(results["selectors"], key=get_sort_key)


def _get_site_noun(site: Results) -> str:
    nouns = {"feature": "SAE feature", "head": "attention head", "vector": "vector"}
    return next((noun for key, noun in nouns.items() if key in site), "site")


def _count_sites(entry: Results) -> str:
    if not entry.get("sites"):
        return format_count(len(entry["support"]), "site")
    counts = collections.Counter(map(_get_site_noun, entry["sites"]))
    return " and ".join(format_count(count, noun) for noun, count in counts.most_common())


def _describe_site(results: Results, site: Results) -> str:
    if "feature" in site:
        part = f"feature {format_feature(site)}"
    else:
        indexed_parts = (f"{key} {site[key]}" for key in ("head", "vector") if key in site)
        part = next(indexed_parts, None) or COMPONENT_NAMES[site["component"]]
    return f"layer {format_sae(results, site)}, {part}"


def _describe_recovery(estimate: Results) -> str:
    if (value := estimate["value"]) is None:
        return "has no defined effect on the gap"
    return f"closes {value:.0%} of the gap" if value >= 0 else f"adds {-value:.0%} to the gap"


def _describe_task_failure(results: Results) -> str | None:
    """Return a sentence if the unpatched accuracy on either side is not significantly above chance."""
    chance = results.get("chance_accuracy", 1 / 4 if results["task"] == "multiple_choice" else 1 / 2)
    side, accuracy = min(results["accuracy"].items(), key=lambda item: item[1]["value"])
    if accuracy["interval"][0] > chance:
        return None
    return (
        f"The unpatched model {'fails' if accuracy['value'] <= chance else 'is not clearly above chance on'} "
        f"this task: it prefers the right answer on {accuracy['value']:.0%} of {side} prompts, where chance "
        f"is {chance:.0%}, so there may be no behaviour to control."
    )


def _build_scorecard(results: Results, name: str) -> Table:
    entry = results["selectors"][name]
    held_out, verdicts = entry["conditions"]["fixed_pair"], entry["verdicts"]

    def format_limit(key: str, relation: str) -> str:
        # Results of earlier releases have no `limits`.
        return f"{relation} {results['limits'][key]:g}" if "limits" in results else "see config.json"

    loops = held_out["feedback"] or ()
    hits = [loop["hit"] for loop in loops if not loop["hit_at_dose_0"]]
    kl_limit, kls = format_limit("off_target_kl", "≤"), entry["off_target_kl"]
    rows = [
        [
            "reachability",
            verdicts["reachability"],
            *_format_estimate(held_out["reachability"]),
            format_limit("reachability", "≤"),
        ],
        [
            "reversal",
            verdicts["reversal"],
            *_format_estimate(held_out["reversal"]),
            format_limit("reversal", "≥"),
        ],
        [
            "dose response",
            verdicts["dose_response"],
            *_format_estimate(held_out["spearman"]),
            format_limit("spearman", "≥"),
        ],
        [
            "feedback",
            verdicts["feedback"],
            f"{sum(hits)} of {len(hits)}" * bool(hits),
            "",
            f"all within {entry['feedback_settings']['tolerance']:.2g}" * bool(hits),
        ],
        [
            "off-target KL, mean",
            verdicts["off_target_mean"],
            *_format_estimate(entry["conditions"]["frozen"]["off_target_kl"]),
            kl_limit,
        ],
        [
            "off-target KL, max",
            verdicts["off_target_every_prompt"],
            "n/a" if None in kls else f"{max(kls):.3g}",
            "",
            kl_limit,
        ],
        ["reuse", "not judged", *_format_estimate(held_out["recovery"]), ""],
    ]
    notes = [
        f"Certificate: {verdicts['certificate']}. It needs reachability, the mean KL and the energy to pass. "
        f"The energy is {format_value(entry['energy'], '.3g')} (limit: {format_limit('energy', '≤')})."
    ]
    if unpatched_hits := [f"{loop['target']:.3g}" for loop in loops if loop["hit_at_dose_0"]]:
        notes.append(f"Feedback targets met at dose 0: {', '.join(unpatched_hits)}.")
    notes += [
        f"n/a: {key} is {reason}." for key, reason in entry["null_reasons"].items() if "interval" not in key
    ]
    title = f"The six axes for {name}, on {format_count(results['pairs']['held_out'], 'held-out pair')}"
    return Table(title, ["axis", "verdict", "value", "95% interval", "passes at"], rows, notes)


def _build_site_table(results: Results, name: str, detail: bool) -> Table:
    entry = results["selectors"][name]
    # Results of earlier releases have only the sites' names, such as L9.H6.END.
    descriptions = (
        [(_describe_site(results, site), site["position"]) for site in entry["sites"]]
        if "sites" in entry
        else [(site_name, site_name.split(".", 2)[2]) for site_name in entry["support"]]
    )
    rows = [[*cells, f"{beta:+.3g}"] for cells, beta in zip(descriptions, entry["beta"], strict=True)]
    has_tokens = any(site.get("tokens") for site in entry.get("sites", ()))
    notes = ["After each feature are the tokens at its position that activate it most."] * has_tokens
    return Table(f"What {name} patched", ["site", "position", "strength"], rows, notes, detail)


def _build_example_table(results: Results, names: list[str]) -> Table:
    example = results["example"]
    rows = [
        [side, quote_text(example[side]), f"{example[f'{side}_readout']:+.2f}"]
        for side in ("source", "target")
    ]
    rows += [
        [
            f"patched by {name}",
            "the source",
            format_value(results["selectors"][name]["example_readout"], "+.2f"),
        ]
        for name in names
    ]
    answers, foils = (", ".join(map(quote_text, example[key])) for key in ("answer", "foil"))
    note = f"The patch should move the source's prediction from {foils} to {answers}."
    return Table("The first held-out pair", ["run", "prompt", "readout"], rows, [note])


def _build_unpatched_table(results: Results) -> Table:
    pairs, sides = results["pairs"], ("source", "target")
    rows = [
        [
            f"accuracy on {side}s",
            f"{estimate['value']:.0%} ({_format_bounds(estimate, '.0%')})",
            f"all {pairs['fit'] + pairs['held_out']}",
        ]
        for side, estimate in results["accuracy"].items()
    ]
    rows += [
        [f"mean readout of {side}s", f"{results[f'{side}_mean']:+.2f}", f"{pairs['fit']} fitting"]
        for side in sides
    ]
    notes = [f"The sites were chosen from {format_count(results['candidates'], 'candidate')}."] * (
        list(results["selectors"]) != ["own"]
    )
    notes += [f"Held-out pairs dropped as copies of fitting pairs: {pairs['dropped']}."] * bool(
        pairs["dropped"]
    )
    task = "your task" if results["task"] == "own" else results["task"]
    return Table(f"The unpatched model on {task}", ["measure", "value (95% interval)", "pairs"], rows, notes)


def _build_condition_table(results: Results, name: str) -> Table:
    entry, rows = results["selectors"][name], []
    for key, label in MEASURE_NAMES.items():
        for condition in ("fixed_pair", "frozen", "refit"):
            if estimate := entry["conditions"][condition].get(key):
                random = entry["random_supports"].get(condition, {}).get(key)
                comparison = (
                    [format_value(random["value"], ".3g"), f"{random['beaten']} of {random['supports']}"]
                    if random
                    else ["", ""]
                )
                rows.append([label, condition.replace("_", " "), *_format_estimate(estimate), *comparison])
    header = ["measure", "condition", "value", "95% interval", "random", "random sets beaten"]
    return Table(f"Each held-out condition for {name}", header, rows, detail=True)


def _build_fitting_table(results: Results, names: list[str]) -> Table:
    rows = [
        [f"{name}: {label}", *_format_estimate(estimate)]
        for name in names
        for key, label in MEASURE_NAMES.items()
        if (estimate := results["selectors"][name]["conditions"]["fit"].get(key))
    ]
    title = f"On the {format_count(results['pairs']['fit'], 'fitting pair')}"
    return Table(title, ["measure", "value", "95% interval"], rows, detail=True)


def _format_estimate(estimate: Results) -> list[str]:
    return [format_value(estimate["value"], ".3g"), _format_bounds(estimate, ".3g")]


def _format_bounds(estimate: Results, format_spec: str) -> str:
    return format_interval(None if None in estimate["interval"] else estimate["interval"], format_spec)
