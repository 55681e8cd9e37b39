"""Model selection and downloads that run in the foreground, where the user sees their progress and errors."""

from functools import cache
from pathlib import Path

import click

from bot.env_file import write_env
from bot.settings import Settings
from engine.model import ModelConnectionError
from memory.home import Home


def select_model(settings: Settings) -> Settings:
    """Return `settings` with the best model for this machine, unless a model is configured.

    If that is not the default model, report the selection and save it to the home's `.env`.
    """
    if not settings.model_url:
        _warn_if_openblas_missing()
    if settings.model or settings.model_url:
        return settings
    from engine.catalog import DEFAULT_MODEL, select_default_model

    model_name = select_default_model()
    if model_name != DEFAULT_MODEL:
        write_env(settings.home, {"PINYON_MODEL": model_name})
        click.echo(
            f"{DEFAULT_MODEL} needs a Mac with 48 GB, so this machine will use {model_name}. "
            f"Change PINYON_MODEL in {Home(settings.home).env_file} to use another.",
            err=True,
        )
    return settings.model_copy(update={"model": model_name})


@cache  # The cache limits the warning to once per process.
def _warn_if_openblas_missing() -> None:
    from engine.catalog import is_cpu_backend
    from engine.mlx.model import preload_openblas

    if is_cpu_backend() and not preload_openblas():
        click.echo(
            "OpenBLAS is missing, so the model will read about ten times more slowly: "
            "install it (`sudo apt install libopenblas0` on Debian or Ubuntu) and start Pinyon again.",
            err=True,
        )


def download_model(settings: Settings) -> Path | None:
    """Download the model with a progress bar, and return its directory.

    Return None if the model is remote. Also return None, after printing the error, if the network is down or the disk
    is full; the engine then retries the download.
    """
    if settings.model_url:
        return None
    from engine.catalog import download_snapshot, select_default_model

    try:
        return download_snapshot(settings.model or select_default_model(), show_progress=True)
    except ModelConnectionError as error:
        click.echo(f"{error} Pinyon keeps trying.", err=True)
        return None


def download_embedder(settings: Settings) -> None:
    """Download the embedding model, if one is configured. A failure is printed, and is not fatal."""
    from knowledge.vectors.embedder import download_embedding_model

    if model_name := settings.embedding_model:
        click.echo(f"Getting {model_name} ready for search.", err=True)
        if not download_embedding_model(model_name):
            click.echo("Search is by words for now: fix that error, or check PINYON_EMBEDDING_MODEL.", err=True)
