"""The same as `sae-jax harvest`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("harvest")
