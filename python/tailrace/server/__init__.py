"""The HTTP server: a file for each protocol, over `service`. Importing this package imports no web framework."""
