"""The HTTP that a model's server and a proxy share. Importing this package imports no web framework."""
