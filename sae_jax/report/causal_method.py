"""A causal test's method, and the words for its subject and readout, which its report shares."""

from sae_jax.report.parts import Results, format_count, format_feature, format_sae

READOUTS = {
    "answer": "the answer's log-probability",
    "answer_and_foil": "the answer's log-probability less the foil's",
    "judge": "the judge's score of the greedy response",
    "following_tokens": "the log-probability of the text that follows",
    "firing_tokens": "the next token's log-probability",
}
MAX_NAMED_FEATURE_COUNT = 3


def get_design(results: Results) -> str:
    """The results of formats 1 to 3 have no `design`, `readout` or `feature_labels`."""
    return results.get("design", "matched")


def get_readout_kind(results: Results) -> str:
    return results.get("readout", "judge" if "calibration" in results else "firing_tokens")


def list_feature_labels(results: Results) -> list[Results]:
    bare_labels = [{"layer": results["layer"], "feature": feature} for feature in results["features"]]
    return results.get("feature_labels", bare_labels)


def describe_readout(results: Results) -> str:
    return READOUTS["answer_and_foil" if results.get("has_foils") else get_readout_kind(results)]


def get_unit(results: Results) -> str:
    return "points" if get_readout_kind(results) == "judge" else "nats"


def describe_feature(results: Results, label: Results) -> str:
    if get_design(results) == "vector":
        return f"your vector at layer {label['layer']}"
    return f"feature {format_feature(label)} of layer {format_sae(results, label)}"


def describe_subject(results: Results) -> str:
    labels = list_feature_labels(results)
    if len(labels) == 1:
        return describe_feature(results, labels[0])
    if get_design(results) != "group":
        return f"each of these {len(labels)} features"
    if len(labels) > MAX_NAMED_FEATURE_COUNT:
        return f"these {len(labels)} features together"
    return f"features {' and '.join(map(format_feature, labels))} together"


def describe_method(results: Results) -> str:
    """Return a methods paragraph for a paper."""
    settings, kinds, design = (
        results["settings"],
        {test["kind"] for test in results["tests"]},
        get_design(results),
    )
    layers = ", ".join(map(str, sorted({label["layer"] for label in list_feature_labels(results)})))
    subject = "a vector" if design == "vector" else format_count(len(results["features"]), "SAE feature")
    controls, readout = results["controls_per_feature"], describe_readout(results)
    same_position = (
        f"Each of up to {controls} controls subtracted the same activations, at the same tokens, along"
    )
    ablation = {
        "each": f"""{same_position} another live feature's decoder row, scaled to equal norm. Each feature was
            judged by its rank among its controls.""",
        "group": f"""The features were ablated at once. {same_position} other live features' decoder rows,
            transformed to have the group's Gram matrix. The group was judged by its rank among them.""",
        "set": f"""{same_position} another live feature's decoder row, scaled to equal norm. A feature scored
            the fraction of its controls that it beat, and the mean score was compared by permutation with
            that of {results["tests"][0].get("reference_count")} random features, scored alike.""",
        "vector": f"""Its activation was the projection onto it, less that projection's mean on other prompts.
            {same_position} a direction drawn with the activations' covariance, and scaled to equal norm. The
            vector was judged by its rank among its controls.""",
        "matched": f"""Each feature was matched to {controls} other features in firing rate, size and the
            model's log-probability where it fires, and the summed ranks among those were tested.""",
    }[design]
    is_marked = get_readout_kind(results).endswith("tokens")
    steered_readout = "the rise of the tokens on which it fires most" if is_marked else "the same readout"
    steering_prompt_count = min(settings["steering_prompts"], results["prompts"])
    steering = f"""We also added each direction on {steering_prompt_count} prompts, at the largest of
        {len(settings["doses"])} doses whose KL on other prompts stayed within {settings["kl_budget"]} nats,
        and measured {steered_readout}. Other directions, calibrated and measured alike, were its controls."""
    movement = "Whether each raises its own tokens more than the others do was tested by permutation."
    smallest_effect = results["tests"][0].get("smallest_effect")
    null_rule = f"A null means that the 95% interval lies within ±{smallest_effect} {get_unit(results)}."
    target = "SAE's reconstruction" if settings["reconstruct"] else "model's activations"
    paragraph = f"""
        We tested {subject} at layer {layers} (counted from 0), under a plan fixed before any effect was
        measured (SHA-256 {results["plan_hash"]}). Of {results["prompts"]} test prompts per language, we took
        those on which it fired, subtracted its contribution from the {target}, and measured the change in
        {readout}. {ablation} {steering * ("steering" in kinds)} {movement * ("movement" in kinds)}
        Tests were one-sided, with Holm's correction over the plan at alpha = {settings["alpha"]}.
        {null_rule * bool(smallest_effect)}"""
    return " ".join(paragraph.split())
