"""One module per command, each with a `run(config, out)` that returns what it writes to results.json."""
