"""The command line's side of pairing: it shows an invitation code and waits until a user redeems it."""

import asyncio
import time

import click

from bot.app import App
from memory.repositories.users import INVITATION_TTL_SECONDS

POLL_INTERVAL_SECONDS = 0.2
MAX_GREETING_POLLS = 25


def create_invitation(app: App, bot_username: str = "") -> str:
    """Create an invitation, for the owner if there is none yet, and return the instructions for using it."""
    as_owner = app.memory.users.owner_id is None
    code = app.memory.users.create_invitation(as_owner=as_owner)
    link_clause = f", or open https://t.me/{bot_username}?start={code}" if bot_username else ""
    opening = "To become the owner, send" if as_owner else "The person to admit sends"
    minutes = INVITATION_TTL_SECONDS // 60
    return f"{opening} the code {code} to the bot in Telegram{link_clause} (it works once, for {minutes} minutes)."


async def pair_owner(app: App, bot_username: str) -> None:
    """Print an invitation, and a new one whenever it expires, until the home has an owner."""
    expires_at = 0.0
    while app.memory.users.owner_id is None:
        if time.time() > expires_at:
            click.echo(create_invitation(app, bot_username))
            expires_at = time.time() + INVITATION_TTL_SECONDS
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
    click.echo("Paired: you are the owner.")
    # Give the greeting time to be sent. If it is not, it stays in the outbox.
    for _ in range(MAX_GREETING_POLLS):
        if app.store.outbox.list_pending_chat_ids():
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
