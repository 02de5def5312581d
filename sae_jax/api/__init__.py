"""The Python interface: what `import sae_jax` offers, and what the commands call."""
