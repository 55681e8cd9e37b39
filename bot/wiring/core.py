"""The components that every other group depends on: settings, the home directory, the store and the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from zoneinfo import ZoneInfo

from bot.channels.terminal import TERMINAL_CAPABILITIES, TERMINAL_CHANNEL
from bot.settings import Settings
from engine.model import Model
from memory.agent_renamer import AgentRenamer
from memory.home import Home
from memory.store import Store

BYTES_PER_GIGABYTE = 10**9


@dataclass(frozen=True, kw_only=True)
class CoreComponents:
    settings: Settings
    home: Home
    store: Store
    model: Model
    # The messages of the errors that persist, by source. /status and `pinyon status` show them to the owner.
    active_errors: dict[str, str] = field(default_factory=dict)

    def get_timezone(self, tenant: str) -> ZoneInfo:
        return self.store.timezones.get(tenant, self.settings.timezone)


def build_core_components(settings: Settings, model: Model | None, clock: Callable[[], float]) -> CoreComponents:
    """Open the home directory and its database. If `model` is None, the settings choose the model."""
    home = Home(settings.home)
    home.root.mkdir(parents=True, exist_ok=True, mode=0o700)
    store = Store(home.database_path, clock)
    store.chats.declare_channel(TERMINAL_CHANNEL, TERMINAL_CAPABILITIES)
    store.file_journal.recover_files()
    AgentRenamer(store.db, home).resume_rename()
    return CoreComponents(settings=settings, home=home, store=store, model=model or _create_model(settings, home))


def _create_model(settings: Settings, home: Home) -> Model:
    """Return the configured model. Nothing is downloaded or loaded until its `wait_until_ready` is called."""
    if settings.model_url:
        from engine.remote.model import RemoteModel

        return RemoteModel(
            settings.model_url,
            settings.model,
            settings.model_api_key,
            context_window=settings.context_window,
            concurrency=settings.model_concurrency,
            enable_warming=settings.model_warm,
            supports_images=settings.model_sees_images,
            cache_directory=home.cache_directory,
        )
    from engine.catalog import select_default_model
    from engine.mlx.model import MlxModel

    cache_memory_gb = settings.cache_memory_gb
    return MlxModel(
        settings.model or select_default_model(),
        home.cache_directory,
        context_window=settings.context_window,
        cache_memory_bytes=None if cache_memory_gb is None else int(cache_memory_gb * BYTES_PER_GIGABYTE),
        cache_disk_bytes=int(settings.cache_disk_gb * BYTES_PER_GIGABYTE),
        wire_memory=settings.wire_memory,
    )
