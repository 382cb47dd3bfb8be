"""File I/O and locks."""
