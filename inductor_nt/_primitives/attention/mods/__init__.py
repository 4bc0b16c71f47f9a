"""Mods: what a user's `score_mod`, `mask_mod` and `attn_mask` do to one score, as a small scalar program.

The program is text, and an argument of the operator. So export, the compile caches and eager mode need to know
nothing of Python functions, and every back end is written from the same terms.

    tracing.py, traced.py, rules.py   Python functions -> terms
    terms.py, program.py              terms, and their text
    formula.py                        a program -> what a kernel computes: index checks and gradients added
    bounds.py                         a mask -> whether a tile can be skipped
    operations.py                     each operation in ATen, Triton, C++ and Metal, and its derivative
    evaluate.py, source.py            terms -> tensors, and terms -> lines of a kernel
"""
