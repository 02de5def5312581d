"""Every key that users can set. Imports neither jax nor transformers, so that a typo is answered at once."""
