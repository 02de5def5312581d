"""Held-out metrics: the splice, its losses, and sums that merge exactly."""
