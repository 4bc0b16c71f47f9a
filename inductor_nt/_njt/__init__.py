"""The NJT front end."""
