"""The `Model` protocol, its two backends (`mlx` and `remote`), and the code that they share."""
