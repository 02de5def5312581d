"""The parts of a causal test: planning, the readouts, the measurements and the verdicts."""
