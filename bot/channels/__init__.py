"""The channels through which users write: Telegram bots and the terminal."""
