"""Rendering of a ``Structure``, which ``display`` extends to answers and terminals.

``tree`` imports this package, so it imports ``tree`` for type checking only.
"""
