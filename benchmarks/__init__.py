"""Benchmarks. Run ``python -m benchmarks --help`` from the top of the checkout."""
