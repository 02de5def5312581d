"""The sparse autoencoder: its kernels, its loss, resampling, and its files."""
