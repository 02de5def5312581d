import os

# sparsify picks its Triton decoder whenever Triton imports, and these tests run it on the CPU.
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
