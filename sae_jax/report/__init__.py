"""What people read: the terminal's table, and report.html with its figures."""
