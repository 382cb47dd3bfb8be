"""Translation of other providers' keywords, messages and tools, for the adapters and the server."""
