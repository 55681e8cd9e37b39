"""A sampler factory that exposes the model's logits to tests."""

import numpy as np


class LogitsRecorder:
    """Creates greedy samplers that record the logits of each output token in `logits[request]`."""

    def __init__(self):
        self.logits = {}

    def __call__(self, request):
        request_logits = []
        self.logits[request] = request_logits

        def sample_token(logits):
            request_logits.append(np.array(logits))
            return logits.argmax()

        return sample_token
