"""The same as `sae-jax attribute`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("attribute")
