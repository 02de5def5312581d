from sae_jax.cli import launch

launch()
