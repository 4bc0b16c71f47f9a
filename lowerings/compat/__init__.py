"""Every change to Inductor, and every private name of it that differs between releases."""
