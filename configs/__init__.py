"""Presets, installed as `sae_jax.presets`."""
