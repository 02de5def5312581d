"""A model together with an SAE: its activations, the token mask, and held-out evaluation."""
