"""``inductor_nt.unpad``: run a padded model on its real positions alone. docs/unpad.md has the method.

api, masks, call    the wrapper, the masks of a call, and tensors that cross a graph break
capture, normalise  Dynamo's graph -> a graph of whole ATen ops, with few spellings and few writes
carries, axes       which dims each op passes through, and so which dims are a mask's B and S
rewrite             each node on packed rows or dense, with `doubts` and `attention`
builder, runtime    the graphs that result, and the functions that they call
region              checks, then runs, one captured graph
"""
