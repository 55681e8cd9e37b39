"""The effective context window of each conversation, and the calibration of token estimates from model responses."""

from collections.abc import Callable

from agents.personas import MIN_CONTEXT_WINDOW, Persona
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import DEFAULT_WEIGHTS, TokenEstimator, TokenFeatures
from engine.model import BackendUnavailable, ContextLengthError, Model
from memory.store import Store
from runtime.errors import ConfigurationError

DEFAULT_CONTEXT_WINDOW = 8192
UNDERESTIMATE_RATIO = 1.25  # A calibration that raises an estimate by more than this explains earlier length errors.
_WEIGHTS_STATE_KEY = "token weights"
_CONTEXT_WINDOW_STATE_KEY = "model window"


class ContextWindowLimits:
    """Provides each conversation's token budget, and keeps the token estimator calibrated."""

    def __init__(self, *, store: Store, model: Model, max_context_window: int | None) -> None:
        self._db = store.db
        self._model = model
        self._max_context_window = max_context_window  # The value of PINYON_CONTEXT_WINDOW.
        self.estimator = TokenEstimator(store.db.get_state(_WEIGHTS_STATE_KEY, DEFAULT_WEIGHTS))
        # A smaller context window that is inferred from a length error applies only to the conversation that had it.
        self._inferred_windows_by_conversation_id: dict[int, int] = {}

    async def wait_until_ready(self, on_unavailable: Callable[[BackendUnavailable], None]) -> None:
        """Wait for the model and store its context window, so that commands know it before the next load finishes."""
        profile = await self._model.wait_until_ready(on_unavailable)
        if profile.context_window != self._db.get_state(_CONTEXT_WINDOW_STATE_KEY):
            self._db.set_state(_CONTEXT_WINDOW_STATE_KEY, profile.context_window)

    def get_model_context_window(self) -> int | None:
        """Return the model's context window, or None if the model has never been ready."""
        profile = self._model.get_status().profile
        return profile.context_window if profile else self._db.get_state(_CONTEXT_WINDOW_STATE_KEY)

    def get_token_budget(self, persona: Persona, conversation_id: int = 0) -> TokenBudget:
        limits = (
            self.get_model_context_window() or DEFAULT_CONTEXT_WINDOW,
            persona.window,
            self._max_context_window,
            self._inferred_windows_by_conversation_id.get(conversation_id),
        )
        return TokenBudget(min(filter(None, limits)))

    def build_overflow_error(self, persona: Persona) -> ConfigurationError:
        """Return the error for a persona that does not fit, with a hint that names the limiting setting."""
        context_window = self.get_token_budget(persona).context_window
        if context_window == persona.window:
            hint = "raise its `window`"
        elif context_window == self._max_context_window:
            hint = "raise PINYON_CONTEXT_WINDOW"
        else:
            hint = "run the model with a larger window and set PINYON_CONTEXT_WINDOW to that"
        return ConfigurationError(
            f"{persona.name}'s persona and tools leave no room to talk in the {context_window:,} tokens that it holds: "
            f"shorten its persona.md, give it fewer tools, or {hint}."
        )

    def calibrate_estimator(self, features: TokenFeatures, actual_tokens: int) -> None:
        """Calibrate the estimator with the token count that the model reported for a prompt with `features`."""
        previous_estimate = self.estimator.estimate_tokens(features)
        self.estimator.calibrate_weights(features, actual_tokens)
        self._db.set_state(_WEIGHTS_STATE_KEY, self.estimator.weights)
        if self.estimator.estimate_tokens(features) > UNDERESTIMATE_RATIO * previous_estimate:
            self._inferred_windows_by_conversation_id.clear()

    def calibrate_from_length_error(
        self, conversation_id: int, token_budget: TokenBudget, features: TokenFeatures, error: ContextLengthError
    ) -> None:
        """Raise the token estimate or lower the conversation's context window, so that its next prompt is smaller."""
        previous_estimate = self.estimator.estimate_tokens(features)
        self.calibrate_estimator(features, error.token_count or 0)
        if error.context_window and error.context_window < token_budget.context_window:
            context_window = error.context_window
        elif self.estimator.estimate_tokens(features) <= previous_estimate:
            rejected_tokens = min(token_budget.context_window, previous_estimate + token_budget.response_tokens)
            context_window = rejected_tokens * 4 // 5
        else:
            return
        self._inferred_windows_by_conversation_id[conversation_id] = max(MIN_CONTEXT_WINDOW, context_window)

    def reset_calibration(self, conversation_id: int) -> None:
        """Discard the weights and the conversation's inferred context window, when no prompt succeeds with them."""
        self._inferred_windows_by_conversation_id.pop(conversation_id, None)
        self.estimator = TokenEstimator()
        self._db.set_state(_WEIGHTS_STATE_KEY, self.estimator.weights)
