"""The in-process MLX backend. Its entry point is model.py, which imports neither MLX nor NumPy at import time."""
