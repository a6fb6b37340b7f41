"""`output=`: asks for a pydantic model's JSON, and turns the reply into that model."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from perdure.domain.base import Json
from perdure.domain.errors import describe_violations
from perdure.starter.types import PerdureError, Reply

M = TypeVar("M", bound=BaseModel)


def format_for(output: type[BaseModel] | None, response_format: Json | None) -> Json | None:
    if output is None:
        return response_format
    if response_format is not None:
        raise PerdureError("Give either `output` or `response_format`.")
    return {"type": "json_schema", "json_schema": {"name": output.__name__, "schema": output.model_json_schema()}}


def parsed(reply: Reply, output: type[M]) -> M:
    if reply.status != "completed" or not reply.text:
        raise PerdureError(f"{reply.run_id or 'The message'} gave no {output.__name__}: {reply.error or reply.status}")
    try:
        return output.model_validate_json(reply.text)
    except ValidationError as error:
        cause = describe_violations(error.errors())
        raise PerdureError(f"The answer of {reply.run_id} is no {output.__name__}: {cause}") from None
