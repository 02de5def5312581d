"""The same as `sae-jax check_device`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("check_device")
