"""The functions of ``inductor_nt.ops``, one module for each family. The NJT front end is written in them too."""
