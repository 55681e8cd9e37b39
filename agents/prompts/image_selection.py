"""Selection of the images of a message that go into a prompt, and the notes about those that are omitted."""

import re
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from agents.prompts.images import (
    ATTACHED_IMAGES_PROMPT,
    NO_VISION_PROMPT,
    WITHHELD_IMAGES_PROMPT,
    format_image_limit_note,
    format_missing_images_note,
)
from agents.prompts.token_budget import TokenBudget
from engine.model import Model, ModelMessage
from knowledge.documents.filesystem import get_stat_signature
from memory.home import Home
from memory.repositories.messages import StoredMessage

PATCH_SIZE_PIXELS = 32  # A square patch with this side length costs one token.
DEFAULT_PATCH_COUNT = 1000
# It captures the width and height in a rendition's file name. Messages in older homes refer to the original file.
RENDITION_SIZE_PATTERN = re.compile(r"\..*-(\d+)x(\d+)\.jpg")


def count_patches(image_path: Path) -> int:
    """Return the patch count that the file name implies, or DEFAULT_PATCH_COUNT if the name has no dimensions."""
    match = RENDITION_SIZE_PATTERN.fullmatch(image_path.name)
    if not match:
        return DEFAULT_PATCH_COUNT
    column_count = max(1, round(int(match[1]) / PATCH_SIZE_PIXELS))
    row_count = max(1, round(int(match[2]) / PATCH_SIZE_PIXELS))
    return column_count * row_count


def split_image_message(message: ModelMessage) -> list[ModelMessage]:
    """Move the images into a preceding message, so that they stay cached whatever is injected before the text."""
    if not message.image_paths:
        return [message]
    return [
        ModelMessage("user", ATTACHED_IMAGES_PROMPT, image_paths=message.image_paths),
        replace(message, image_paths=()),
    ]


@dataclass(kw_only=True)
class ImageSelector:
    home: Home
    model: Model
    _quarantined_signatures: dict[Path, str] = field(default_factory=dict)  # The values are stat signatures.

    def quarantine_image(self, image_path: Path) -> None:
        """Treat an image that the model could not decode as missing, until the file changes or the process restarts."""
        self._quarantined_signatures[image_path] = get_stat_signature(image_path)

    def is_available(self, image_path: Path) -> bool:
        if not image_path.is_file():
            return False
        quarantined_signature = self._quarantined_signatures.get(image_path)
        return quarantined_signature is None or quarantined_signature != get_stat_signature(image_path)

    def is_vision_supported(self) -> bool:
        """Return whether the model accepts images. This is assumed until its profile is known."""
        profile = self.model.get_status().profile
        return not profile or profile.supports_images

    def list_available_images(self, message: StoredMessage) -> list[Path]:
        if not (message.metadata.images and self.is_vision_supported()):
            return []
        image_paths = (self.home.root / relative_path for relative_path in message.metadata.images)
        return list(filter(self.is_available, image_paths))

    def attach_history_images(
        self, message: StoredMessage, model_message: ModelMessage, token_budget: TokenBudget
    ) -> ModelMessage:
        """Attach the images that the message's own turn included, or none unless all of them are renditions."""
        relative_paths = message.metadata.images
        are_renditions = all(RENDITION_SIZE_PATTERN.fullmatch(Path(path).name) for path in relative_paths)
        max_image_count = len(relative_paths) - message.metadata.withheld_image_count if are_renditions else 0
        return self.attach_images(message, model_message, token_budget, max_image_count)

    def attach_images(
        self, message: StoredMessage, model_message: ModelMessage, token_budget: TokenBudget, max_image_count: int
    ) -> ModelMessage:
        """Return `model_message` with up to `max_image_count` images of `message`, and notes about the others.

        The images share `token_budget.file_tokens`, but the first is included even if it exceeds that.
        """
        sent_count = len(message.metadata.images)
        if not sent_count:
            return model_message
        if not self.is_vision_supported():
            return replace(model_message, text=f"{model_message.text}\n{NO_VISION_PROMPT}")
        available_paths = self.list_available_images(message)
        cumulative_patch_counts = accumulate(map(count_patches, available_paths))
        fitting_count = sum(patch_count <= token_budget.file_tokens for patch_count in cumulative_patch_counts)
        selected_paths = available_paths[: min(max_image_count, max(fitting_count, 1))]
        lines = [model_message.text]
        if missing_count := sent_count - len(available_paths):
            lines.append(format_missing_images_note(missing_count=missing_count, sent_count=sent_count))
        if len(selected_paths) < len(available_paths):
            if selected_paths:
                lines.append(format_image_limit_note(shown_count=len(selected_paths), sent_count=len(available_paths)))
            else:
                lines.append(WITHHELD_IMAGES_PROMPT)
        return replace(model_message, text="\n".join(lines), image_paths=tuple(selected_paths))
