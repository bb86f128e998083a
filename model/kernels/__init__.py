"""Fast forms of the operations in model/nn/ops.py, and choosing among them.

The plain form is the *reference*, and defines the network. A fast one is a *candidate*, and is used
only if it matches. Training chooses in autotune.py. Scoring chooses in choose.py, and so imports
neither that nor the kernels that only training uses (cpu.py and the Triton ones).
"""
