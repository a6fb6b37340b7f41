"""Refuses an image's link for a model that would never see the image."""

from collections.abc import Sequence

from perdure.api.dependencies import Scope
from perdure.domain.errors import Invalid
from perdure.domain.models.models import Model
from perdure.domain.runs.messages import Image, Message


def has_image_links(messages: Sequence[Message]) -> bool:
    return any(isinstance(part, Image) and not part.inline() for message in messages for part in message.parts)


def check_image_links(scope: Scope, model: Model, messages: Sequence[Message]) -> None:
    if not has_image_links(messages):
        return
    profile = scope.models.providers.endpoints.profile(model)
    if profile.images and not profile.image_links:
        raise Invalid("This agent's provider does not fetch an image by its `url`. Send the image itself, in base64.")
