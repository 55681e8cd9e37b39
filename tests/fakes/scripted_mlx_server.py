"""Runs the real `mlx_lm.server` with a sampler that generates the text of script.txt in the model directory."""

import sys
from pathlib import Path

from engine.mlx.model import preload_openblas
from tests.fakes import mlx_server

if __name__ == "__main__":
    preload_openblas()
    import mlx.core as mx
    from mlx_lm import server

    script_path = Path(sys.argv[sys.argv.index("--model") + 1], "script.txt")

    def make_sampler(_, tokenizer):
        text = script_path.read_text() if script_path.exists() else ""
        token_ids = iter(tokenizer.encode(text, add_special_tokens=False))
        return lambda _: mx.array([next(token_ids, tokenizer.eos_token_id)])

    server._make_sampler = make_sampler
    mlx_server.main()
