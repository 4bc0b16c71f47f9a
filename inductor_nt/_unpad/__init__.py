"""``inductor_nt.unpad``: run a padded model on its real positions alone. docs/unpad.md has the method.

api, runner, masks, call    the wrapper, the masks of a call, and tensors that cross a graph break
capture, normalise, writes  Dynamo's graph -> whole ATen ops, with few spellings and few writes
carries, axes, patterns     which dims each op carries, which are a mask's B and S, and what is attention
analysis                    all of that for one graph
rewrite, values, attention  each node on packed rows or dense
facts, doubts               what masks and labels say about a node, and where padding may have reached
builder, runtime, compiler  the graphs that result, the functions that they call, and their compilation
plan, region                the checks ahead of a call, and the choice of a graph
"""
