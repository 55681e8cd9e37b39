"""The slash commands, shared by Telegram and the terminal."""
