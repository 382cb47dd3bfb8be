"""The `Plan` of a request, and search queries, from a `Structure`. No torch, no I/O."""
