"""Opens what a config names: the model, the data, and saved SAEs with their runs."""
