"""Attention over the paged KV cache, with steering given as span biases."""
