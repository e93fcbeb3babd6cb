"""The HTTP server: its process, its routes and its access checks."""
