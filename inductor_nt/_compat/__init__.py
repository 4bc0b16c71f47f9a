"""Every change to PyTorch, and every private name that differs between releases, that needs no Inductor."""

# A file of rows -> the module whose import installs it.
FILES = {
    "aten": "torch.nested",
    "njt": "torch.nested._internal.ops",
    "causal_bias": "torch.nn.attention.bias",
    "flops": "torch.utils.flop_counter",
    "fbgemm": "fbgemm_gpu",
    "ddp": "torch._dynamo.backends.distributed",
    "loggers": "inductor_nt._unpad.call",
    "export": "torch.export._trace",
    "tracing": "torch._functorch.aot_autograd",
}
