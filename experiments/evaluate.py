"""The same as `sae-jax evaluate`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("evaluate")
