"""The same as `sae-jax steer`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("steer")
