"""What features respond to: search, examples, and sharing between languages."""
