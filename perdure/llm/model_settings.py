"""Which of an agent's model settings a model takes."""

from typing import get_args

from perdure.domain.models.models import Effort, ModelSettings
from perdure.domain.models.profiles import DialectName, Profile

_EFFORTS: tuple[str, ...] = get_args(Effort)
_NO_FIELD_FOR: dict[DialectName, tuple[str, ...]] = {
    "chat": ("reasoning_budget", "top_k", "seed"),  # Servers differ on the last two, and some refuse them.
    "responses": ("frequency_penalty", "presence_penalty", "reasoning_budget", "top_k", "seed", "stop"),
    "messages": ("temperature", "frequency_penalty", "presence_penalty", "verbosity", "top_p", "top_k", "seed"),
    "ollama": ("reasoning_budget", "verbosity"),
}


def nearest_effort(wanted: str | None, profile: Profile) -> str | None:
    """The level that the model has which is closest to the wanted one. Of two, the lower, unless that is none."""
    if wanted is None or profile.efforts is None:
        return wanted
    levels = [each for each in profile.efforts if each != "none" or wanted == "none"]
    return min(levels, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(wanted)), default=None)


def effort_of(settings: ModelSettings, profile: Profile) -> str | None:
    """The effort to ask for, where that is the only way to turn reasoning on or off."""
    if settings.reasoning is False:
        return nearest_effort("none", profile)
    return nearest_effort(settings.reasoning_effort or ("medium" if settings.reasoning else None), profile)


def refusals(settings: ModelSettings, profile: Profile) -> dict[str, str]:
    """For each setting that is given and that the model does not take, why not."""
    reasons = dict.fromkeys((*_NO_FIELD_FOR[profile.dialect], *profile.refused_settings), "")
    if "frequency_penalty" in profile.refused_settings:
        reasons |= dict.fromkeys(("presence_penalty", "stop"), "")
    if profile.dialect == "messages" and not all(map(str.strip, settings.stop or ())):
        reasons["stop"] = " if one of them is only whitespace"
    effort = effort_of(settings, profile)
    if not profile.temperature_while_reasoning and (effort != "none" if effort else profile.thinks_by_default):
        can_stop = profile.efforts is None or "none" in profile.efforts
        advice = " while it reasons. Set its reasoning effort to none" if can_stop else ", which always reasons"
        reasons = (
            dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "top_p", "stop"), advice) | reasons
        )
    if profile.efforts == () and settings.reasoning_effort not in ("none", "minimal"):
        reasons["reasoning_effort"] = ", which has no levels of reasoning"
    return {name: reason for name, reason in reasons.items() if getattr(settings, name) is not None}


def taken(settings: ModelSettings, profile: Profile) -> ModelSettings:
    """The settings, less those that the model does not take."""
    return settings.but(**dict.fromkeys(refusals(settings, profile)))
