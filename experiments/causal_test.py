"""The same as `sae-jax causal_test`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("causal_test")
