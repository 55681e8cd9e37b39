"""The host side of `pinyon rename-agent`. All work is paused during the rename, and then resumes from the store."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bot.app import App
from bot.control.protocol import ControlConnection
from bot.settings import Settings, to_agent_token_key
from memory.agent_renamer import AgentRenamer
from runtime.errors import StorageError

POLL_INTERVAL_SECONDS = 0.05


async def rename_agent(app: App, connection: ControlConnection, old_name: str, new_name: str) -> tuple[str, str]:
    """Rename the agent, and return the old and the new name in their stored letter case."""
    renamer = AgentRenamer(app.store.db, app.home)
    document_store = app.knowledge.document_store
    directories = [app.home.get_agent_directory(name) for name in renamer.validate_names(old_name, new_name)]
    # Indexing a large file can take minutes, so the chats are paused only after it has finished.
    while document_store.is_syncing(directories):
        connection.send_progress("Directories that are still being read", 1, 0)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
    renamer.validate_names(old_name, new_name)  # The agents may have changed during any wait.
    with _pause_all_tenants(app):
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        while app.dispatcher.list_running_items() or document_store.is_syncing(directories):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        old_name, new_name = renamer.validate_names(old_name, new_name)
        try:
            renamer.rename_agent(old_name, new_name)
        except OSError as error:
            cause = f"{error.filename} cannot be changed ({error.strerror})"
            raise StorageError(f"{cause}, so {old_name} keeps its name: check its permissions and the disk.") from error
        app.context.transcripts.evict_all()
        _transfer_bot_token(app.settings, old_name, new_name)
    return old_name, new_name


@contextmanager
def _pause_all_tenants(app: App) -> Iterator[None]:
    """Pause the inbox items and the background jobs of every tenant."""
    conversations = app.store.conversations
    tenants = {running.chat.tenant for running in app.dispatcher.list_running_items()}
    tenants.update(conversations.get_tenants_by_conversation().values())
    with ExitStack() as pauses:
        for tenant in tenants:
            pauses.enter_context(app.dispatcher.pause_tenant(tenant))
            pauses.enter_context(app.background.scheduler.suspend_conversations(conversations.list_for_tenant(tenant)))
        yield


def _transfer_bot_token(settings: Settings, old_name: str, new_name: str) -> None:
    """Move the agent's token to its new name in memory, so that its bot works until the settings are reloaded."""
    tokens = settings.agent_tokens
    old_key = to_agent_token_key(old_name)
    new_key = to_agent_token_key(new_name)
    if old_key in tokens and new_key not in tokens:
        tokens[new_key] = tokens.pop(old_key)
