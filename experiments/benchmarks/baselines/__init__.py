"""PyTorch baselines for each command. None imports sae-jax.

Each function takes the command's config keys and the directory of a finished sae-jax run, from which it reads
choices such as the features. It returns the difference between the results, if they are comparable.
"""
