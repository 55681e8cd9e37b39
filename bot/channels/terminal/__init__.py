"""The terminal chat, which consists of a channel in the host process and a client in the user's terminal."""

from memory.repositories.chats import ChannelCapabilities

TERMINAL_CHANNEL = "terminal"
TERMINAL_CAPABILITIES = ChannelCapabilities(is_local=True)
