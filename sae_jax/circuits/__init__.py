"""From a prediction to the features that make it."""
