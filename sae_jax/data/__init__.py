"""From users' files to fixed rows of tokens or activations."""
