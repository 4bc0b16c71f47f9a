"""Chains of ops over the same sequences, in one pass over the rows.

================  =============================================================================
``elementwise``   the nodes that a kernel can evaluate on values which it holds
``recipe``        a group of nodes, cut out of the graph and replaced by one call
``folds``         finds folds that share a read, with what follows from them
``pooling``       finds sums weighted by a softmax of scores that come from the same rows
``lower``         turns each kind of recipe into kernels
================  =============================================================================
"""
