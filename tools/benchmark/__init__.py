"""Times Marvin against PyTorch and JAX. From the repository's root: python -m tools.benchmark --help"""
