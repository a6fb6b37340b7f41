"""Why runs end."""

from enum import StrEnum


class StopReason(StrEnum):
    """Why a run ended, by Letta's names."""

    END_TURN = "end_turn"
    MAX_STEPS = "max_steps"
    TOOL_RULE = "tool_rule"
    REQUIRES_APPROVAL = "requires_approval"
    CANCELLED = "cancelled"
    ERROR = "error"
    LLM_API_ERROR = "llm_api_error"
    INVALID_LLM_RESPONSE = "invalid_llm_response"
    INVALID_TOOL_CALL = "invalid_tool_call"
    MAX_TOKENS_EXCEEDED = "max_tokens_exceeded"
    INSUFFICIENT_CREDITS = "insufficient_credits"
    CONTEXT_OVERFLOW = "context_window_overflow_in_system_prompt"
