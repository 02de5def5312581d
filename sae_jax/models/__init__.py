"""One decoder for every model family, its weights, and the hooks that read and edit it."""
