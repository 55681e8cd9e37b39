"""A model that responds immediately, so that a benchmark measures only the application."""

import time

from engine.model import ModelProfile, ModelResponse, ModelStatus, ToolCall

DELEGATION_PROMPT = "ask the coder"  # A prompt that ends with this text gets an `ask_agent` call.


class InstantModel:
    def __init__(self, context_window):
        self.profile = ModelProfile(context_window)
        self.last_request_time = 0.0

    async def wait_until_ready(self, on_unavailable=None):
        return self.profile

    async def stream_response(self, request):
        self.last_request_time = time.perf_counter()
        if request.messages[-1].text.endswith(DELEGATION_PROMPT):
            yield ModelResponse("", (ToolCall("1", "ask_agent", {"agent": "coder", "question": "Which port is it?"}),))
        else:
            yield ModelResponse("So it is, and there is no more to say about it.")

    async def warm_cache(self, request):
        pass

    async def estimate_prefill_seconds(self, request):
        return 0

    def release_cache(self, cache_key):
        pass

    async def erase_caches(self, tenant):
        pass

    def get_status(self):
        return ModelStatus("instant", "ready", self.profile)

    async def close(self):
        pass
