"""What a run needs, read from its compiled programs without running them."""
