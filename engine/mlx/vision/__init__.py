"""Image input through the vision tower of Qwen 3.5 and 3.6, which mlx-lm does not load."""
