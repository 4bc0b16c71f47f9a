"""Every change to PyTorch, and every private name that differs between releases, that needs no Inductor."""
