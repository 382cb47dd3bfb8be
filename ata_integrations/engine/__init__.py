"""The inference engine: model loading, the paged KV cache, attention and the decode loop."""
