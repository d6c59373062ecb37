"""Interprets the PTX of our CUDA kernels for sm_80 and sm_89, so that they can be tested without a GPU.

A thread block's warps run one at a time, each as far as the next barrier. It finds wrong arithmetic and
addresses, and missing barriers and waits. It cannot find a fault of ptxas, or a race within one warp.
"""
