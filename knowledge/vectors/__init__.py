"""Vector search. `client` runs in the daemon, and the other modules run in the worker process."""
