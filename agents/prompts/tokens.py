"""Token estimation without a tokenizer, calibrated against the prompt token counts that the model reports."""

import copy
import json
import operator
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

from agents.prompts.image_selection import count_patches, split_image_message
from engine.model import ModelMessage, ToolSchema
from runtime.serialization import serialize_record

# A feature vector has one count for each byte class, then the counts of images, image patches, messages and schema
# bytes. For any tokenizer, the token count is close to a weighted sum of these.
type TokenFeatures = tuple[int, ...]

# Each class has its member bytes and its default weight, in tokens per byte.
_BYTE_CLASSES = (
    (string.ascii_letters.encode(), 0.17),
    (b" ", 0.3),
    (string.digits.encode(), 1.0),
    (string.punctuation.encode(), 0.7),
    (b"\n\t", 0.8),
    (bytes(range(0xC2, 0xE0)), 0.4),  # The UTF-8 lead bytes of Cyrillic, Greek, Arabic and accented letters.
    (bytes(range(0xE0, 0xF0)), 0.9),  # The lead bytes of Chinese, Japanese, Korean and Indic characters.
    (bytes(range(0xF0, 0xF5)), 2.0),  # The lead bytes of emoji.
)
# This `bytes.translate` table maps a byte to the index of its class, or to 255 if it has none.
_BYTE_CLASS_TABLE = bytes(
    next((index for index, (members, _) in enumerate(_BYTE_CLASSES) if byte in members), 255) for byte in range(256)
)
_BYTE_CLASS_WEIGHTS = tuple(weight for _, weight in _BYTE_CLASSES)
_IMAGE_WEIGHT = 2.0
_PATCH_WEIGHT = 1.0
_MESSAGE_WEIGHT = 5.0
_SCHEMA_BYTE_WEIGHT = 0.35
DEFAULT_WEIGHTS = (*_BYTE_CLASS_WEIGHTS, _IMAGE_WEIGHT, _PATCH_WEIGHT, _MESSAGE_WEIGHT, _SCHEMA_BYTE_WEIGHT)
_IMAGE_INDEX = len(_BYTE_CLASSES)
_PATCH_INDEX = _IMAGE_INDEX + 1
_PRIOR_STANDARD_DEVIATIONS = (
    *(weight / 2 for weight in _BYTE_CLASS_WEIGHTS),
    1000,  # Some models use a fixed number of tokens per image, whatever its size.
    1,
    _MESSAGE_WEIGHT / 2,
    _SCHEMA_BYTE_WEIGHT / 2,
)
ZERO_FEATURES: TokenFeatures = (0,) * len(DEFAULT_WEIGHTS)

# Tokenizers differ most on non-Latin scripts, which can cost one token per byte, and least on English.
MAX_DEVIATION_RATIO = 6
MAX_ENGLISH_DEVIATION_RATIO = 2.5
_ENGLISH_SAMPLE = "The ferry leaves at nine, so we should pack tonight and take the early bus to the harbour."

_TOOL_CALL_OVERHEAD_MESSAGES = 4  # The markup of a tool call costs as much as that of this many messages.
_SCHEMA_OVERHEAD_BYTES = 50
_PROCESS_NOISE_RATIO = 0.02  # It is relative to the default weight.
_MEASUREMENT_NOISE_RATIO = 0.005  # It is relative to the reported token count.


def extract_text_features(text: str, message_count: int = 0, image_paths: Sequence[Path] = ()) -> TokenFeatures:
    class_indexes = text.encode(errors="replace").translate(_BYTE_CLASS_TABLE)
    byte_counts = map(class_indexes.count, range(len(_BYTE_CLASSES)))
    return (*byte_counts, len(image_paths), sum(map(count_patches, image_paths)), message_count, 0)


def extract_message_features(message: ModelMessage) -> TokenFeatures:
    call_text = "".join(call.name + json.dumps(dict(call.arguments), ensure_ascii=False) for call in message.tool_calls)
    parts = split_image_message(message)
    text = "".join(part.text for part in parts) + call_text
    message_count = len(parts) + _TOOL_CALL_OVERHEAD_MESSAGES * len(message.tool_calls)
    return extract_text_features(text, message_count, message.image_paths)


def extract_schema_features(schema: ToolSchema) -> TokenFeatures:
    return (*ZERO_FEATURES[:-1], len(json.dumps(serialize_record(schema))) + _SCHEMA_OVERHEAD_BYTES)


def sum_features(feature_vectors: Iterable[TokenFeatures]) -> TokenFeatures:
    return tuple(map(sum, zip(ZERO_FEATURES, *feature_vectors, strict=True)))


def approximate_feature_tokens(features: TokenFeatures) -> int:
    return round(_compute_dot_product(DEFAULT_WEIGHTS, features))


def approximate_tokens(text: str) -> int:
    """Return an uncalibrated estimate, for truncation that must give the same result in every prompt."""
    return approximate_feature_tokens(extract_text_features(text))


class TokenEstimator:
    """A Kalman filter over the feature weights, so that each script and type of text is calibrated separately."""

    def __init__(self, weights: Sequence[float] = DEFAULT_WEIGHTS) -> None:
        self.weights = list(weights if _are_weights_plausible(weights) else DEFAULT_WEIGHTS)
        self._covariance = [[0.0] * len(DEFAULT_WEIGHTS) for _ in DEFAULT_WEIGHTS]
        for index, standard_deviation in enumerate(_PRIOR_STANDARD_DEVIATIONS):
            self._covariance[index][index] = standard_deviation**2

    def estimate_tokens(self, features: TokenFeatures) -> int:
        return round(_compute_dot_product(self.weights, features))

    def estimate_text_tokens(self, text: str) -> int:
        return self.estimate_tokens(extract_text_features(text))

    def calibrate_weights(self, features: TokenFeatures, actual_tokens: int) -> None:
        """Update the weights from a reported count, unless it is an outlier or would inflate estimates for English."""
        default_estimate = approximate_feature_tokens(features)
        if not default_estimate / MAX_DEVIATION_RATIO < actual_tokens < default_estimate * MAX_DEVIATION_RATIO:
            return
        previous_weights = self.weights.copy()
        previous_covariance = copy.deepcopy(self._covariance)
        self._apply_kalman_update(features, actual_tokens)
        if not _are_weights_plausible(self.weights):
            self.weights = previous_weights
            self._covariance = previous_covariance

    def _apply_kalman_update(self, features: TokenFeatures, actual_tokens: int) -> None:
        residual = actual_tokens - self.estimate_tokens(features)
        is_large_residual = abs(residual) > actual_tokens / 4
        for index, default_weight in enumerate(DEFAULT_WEIGHTS):
            # A large residual indicates a different tokenizer or, if the prompt has images, a different image cost.
            may_have_changed = is_large_residual and (
                index in (_IMAGE_INDEX, _PATCH_INDEX) or not features[_IMAGE_INDEX]
            )
            noise = _PRIOR_STANDARD_DEVIATIONS[index] if may_have_changed else _PROCESS_NOISE_RATIO * default_weight
            self._covariance[index][index] += noise**2
        cross_covariance = [_compute_dot_product(row, features) for row in self._covariance]
        measurement_noise = _MEASUREMENT_NOISE_RATIO * actual_tokens
        residual_variance = _compute_dot_product(cross_covariance, features) + measurement_noise**2 + 1
        for index, default_weight in enumerate(DEFAULT_WEIGHTS):
            correction = cross_covariance[index] * residual / residual_variance
            self.weights[index] = max(default_weight / 50, self.weights[index] + correction)
            self._covariance[index] = [
                covariance - cross_covariance[index] * cross_term / residual_variance
                for covariance, cross_term in zip(self._covariance[index], cross_covariance, strict=True)
            ]


def _are_weights_plausible(weights: Sequence[float]) -> bool:
    """Test `weights` on English text and tool schemas, which every system prompt contains."""
    schema_features = (*ZERO_FEATURES[:-1], len(_ENGLISH_SAMPLE))
    features = sum_features([extract_text_features(_ENGLISH_SAMPLE), schema_features])
    max_tokens = MAX_ENGLISH_DEVIATION_RATIO * approximate_feature_tokens(features)
    return len(weights) == len(features) and _compute_dot_product(weights, features) <= max_tokens


def _compute_dot_product(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(operator.mul, left, right, strict=False)))
