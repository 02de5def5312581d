"""The same as `sae-jax browse`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("browse")
