"""A module or package for each protocol, and the request fields that they share."""
