"""Launchers that turn a `Kernel` into an Inductor node, one for each language. They know no op."""
