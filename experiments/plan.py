"""The same as `sae-jax plan`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("plan")
