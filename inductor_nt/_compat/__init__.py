"""Every change to PyTorch, and every private name that differs between releases, that needs no Inductor."""

# Torch imports the first when an NJT is made. Until then, the files that wait for these cost a program nothing.
FIRST_NJT = "torch.nested._internal.ops"
FIRST_OP = "inductor_nt._plugin.first_op"

# A file of rows -> the modules that it waits for. It is installed once all have been imported.
FILES = {
    "aten": ["torch.nested"],
    "njt": [FIRST_NJT],
    "dynamo": [FIRST_NJT, "torch._dynamo.output_graph"],
    "subclasses": ["inductor_nt._plugin.plain_types", "torch._dynamo.variables.builder"],
    "shared_inputs": ["torch._dynamo.repro.after_dynamo"],
    "causal_bias": ["torch.nn.attention.bias"],
    "flops": ["torch.utils.flop_counter"],
    "fbgemm": ["fbgemm_gpu"],
    "ddp": [FIRST_NJT, "torch._dynamo.backends.distributed"],
    "unpad": ["inductor_nt._unpad.run.runner"],
    "layers": ["inductor_nt._unpad.run.runner"],
    "export": ["torch.export._trace"],
    "export_tracer": [FIRST_NJT, "torch.export._trace"],
    "losses": ["torch._functorch.aot_autograd"],
    "tracing": [FIRST_NJT, "torch._functorch.aot_autograd"],
}

# The same for the files of `lowerings/compat/` that wait for more than Inductor.
LATE_LOWERINGS = {
    "any_rows": ["inductor_nt._unpad.run.runner"],
    "data_sizes": [FIRST_OP],
    "launch_hints": [FIRST_OP],
    "nested_ints": [FIRST_NJT],
    "njt_scalars": [FIRST_NJT],
    "recompute": [FIRST_OP],
}
