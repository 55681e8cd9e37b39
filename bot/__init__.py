"""The application layer: command line, settings, wiring, daemon, control socket, and Telegram and terminal channels."""
