from zoneinfo import ZoneInfo

import pytest

from bot.app import App
from bot.settings import Settings

UNREACHABLE_URL = "http://127.0.0.1:9"


@pytest.fixture
def app(tmp_path):
    """Provide an `App` that is constructed but not started."""
    settings = Settings(
        home=tmp_path / "home",
        timezone=ZoneInfo("Asia/Tokyo"),
        api_url=UNREACHABLE_URL,
        model_url=UNREACHABLE_URL,
        embedding_model="",
    )
    app = App(settings)
    app.store.db.execute("PRAGMA synchronous=OFF")
    yield app
    app.store.close()
