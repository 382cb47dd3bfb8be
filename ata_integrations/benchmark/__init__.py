"""Latency, throughput and memory of ATA and its peers, on the same weights and prompts."""
