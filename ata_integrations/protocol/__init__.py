"""Framework-independent requests, outputs and streams."""
