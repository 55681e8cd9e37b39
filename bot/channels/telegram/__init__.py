"""The Telegram channel, which writes updates to the inbox and delivers the outbox to chats."""
