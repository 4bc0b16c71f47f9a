"""The conformance set behind ``python -m inductor_nt check``."""
