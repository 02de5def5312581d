"""The tree that a checkpoint stores for each SAE. Renaming a field of `TrainState` changes no key."""

from typing import Any

import jax
from flax import traverse_util

from sae_jax.training.step import TrainState

type StoredTree = dict[str, Any]

# From an attribute to its stored key. An attribute that is None is not stored.
PARAMETER_KEYS = {
    "decoder": "decoder",
    "encoder_weights": "encoder_offset",
    "encoder_bias": "encoder_bias",
    "decoder_bias": "decoder_bias",
    "input_map": "mixing",
    "thresholds": "thresholds",  # Since format 2.
}
STATISTICS_KEYS = {"mean": "scaling/mean", "deviation": "scaling/deviation", "max_norm": "max_norm"}
STATE_KEYS = {
    **{f"parameters.{attribute}": f"parameters/{key}" for attribute, key in PARAMETER_KEYS.items()},
    **{f"moments.{attribute}": f"moments/{key}" for attribute, key in PARAMETER_KEYS.items()},
    "tokens_since_fired": "idle",
    "step": "step",
    "key": "key",
    "metric_sums": "curve",
    "batch_threshold": "cut",  # Since format 2.
}


def to_stored_tree(state: TrainState) -> StoredTree:
    leaves = {_get_stored_key(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    return traverse_util.unflatten_dict(leaves, sep="/")


def from_stored_tree(shape: TrainState, tree: StoredTree) -> TrainState:
    leaves = traverse_util.flatten_dict(tree, sep="/")
    return jax.tree.map_with_path(lambda path, _: leaves[_get_stored_key(path)], shape)


def to_adam_layout(tree: StoredTree) -> StoredTree:
    """Format 1 may hold Adam's state in place of `step` and `moments`."""
    adam_state = {"count": tree["step"], "mu": tree["moments"], "nu": tree["moments"]}
    return {key: tree[key] for key in tree.keys() - {"step", "moments"}} | {"optimiser": adam_state}


def from_adam_layout(tree: StoredTree) -> StoredTree:
    """Adam's second moment has RMSProp's decay, so it carries over. The momentum is not used."""
    return tree | {"step": tree["optimiser"]["count"], "moments": tree["optimiser"]["nu"]}


def _get_stored_key(path: jax.tree_util.KeyPath) -> str:
    attribute = jax.tree_util.keystr(path, simple=True, separator=".")
    match attribute.split("."):
        case ["site_statistics", "0", name]:
            return STATISTICS_KEYS[name]
        case ["site_statistics", site_index, name]:
            return f"site_{site_index}/{STATISTICS_KEYS[name]}"
    return STATE_KEYS[attribute]
