"""Whether features do anything: planned edits, measured against controls."""
