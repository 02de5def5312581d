"""The same as `sae-jax train`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("train")
