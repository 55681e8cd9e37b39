import pytest

from engine.remote.model import RemoteModel


@pytest.fixture
async def create_remote_model():
    """Return a factory of `RemoteModel` instances, which are closed after the test."""
    models = []

    def create_model(*args, **kwargs):
        model = RemoteModel(*args, **kwargs)
        models.append(model)
        return model

    yield create_model
    for model in models:
        await model.close()
