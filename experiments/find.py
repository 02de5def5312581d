"""The same as `sae-jax find`."""

from sae_jax.cli import launch

if __name__ == "__main__":
    launch("find")
