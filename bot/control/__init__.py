"""The control socket, through which a CLI process reaches the host: the one process that owns a home directory.

If no host is running, the CLI process becomes the host.
"""
