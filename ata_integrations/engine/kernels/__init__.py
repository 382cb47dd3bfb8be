"""Triton kernels. Importing these modules requires Triton."""
