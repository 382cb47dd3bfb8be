"""An OpenAI-compatible HTTP server, and its deployment on Ray.

``app`` and ``server`` require the ``serve`` extra; ``ray_serve`` and ``ray_data`` require ``ray``.
"""

DEFAULT_MAX_PENDING = 64
"""The default limit on queued or running requests per server or replica."""
API_KEY_VARIABLE = "ATA_API_KEY"
"""The environment variable that holds the server's API key."""
