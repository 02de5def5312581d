"""The same as `sae-jax cross_lingual`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("cross_lingual")
