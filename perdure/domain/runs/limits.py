"""What bounds a run."""

from typing import Annotated

from pydantic import Field

DEFAULT_MAX_STEPS = 50
MOST_STEPS = 100_000

MaxSteps = Annotated[int, Field(ge=1, le=MOST_STEPS)]
