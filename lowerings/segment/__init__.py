"""Segment kernels as Inductor nodes, for each back end. ``inductor_nt._segment`` explains slots, spans and tiles."""
