import pytest

from engine.mlx.model import MlxModel, preload_openblas

preload_openblas()  # This must precede the first import of MLX by a test module.


@pytest.fixture(scope="session")
def load_tokenizer_cached():
    """Return a memoized `load_tokenizer`, because parsing the tokenizer dominates the tiny model's load time."""
    from mlx_lm.utils import load_tokenizer

    tokenizers = {}

    def get_tokenizer(path, *args, **kwargs):
        if path not in tokenizers:
            tokenizers[path] = load_tokenizer(path, *args, **kwargs)
        return tokenizers[path]

    return get_tokenizer


@pytest.fixture
async def create_model(tiny_model_directory, tmp_path, monkeypatch, load_tokenizer_cached):
    """Return a factory of `MlxModel` instances, which share one cache directory and are closed after the test."""
    monkeypatch.setattr("mlx_lm.utils.load_tokenizer", load_tokenizer_cached)
    models = []

    def create_mlx_model(name=tiny_model_directory, cache=tmp_path / "cache", **options):
        model = MlxModel(str(name), cache, **options)
        models.append(model)
        return model

    yield create_mlx_model
    for model in models:
        await model.close()
