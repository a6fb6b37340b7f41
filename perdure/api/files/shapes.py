"""Letta's shapes for files."""

from datetime import datetime
from typing import Annotated

from fastapi import Path
from pydantic import BaseModel, Field

from perdure.api.shapes import MAX_PAGE, LongPageQuery, PageQuery
from perdure.domain.ids import id_pattern
from perdure.domain.memory.files import File, FileStatus

FileId = Annotated[str, Path(pattern=id_pattern("file"))]


class FileQuery(PageQuery):
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)
    include_content: bool = False


class AgentFileQuery(LongPageQuery):
    cursor: str | None = None
    is_open: bool | None = None


class FileResponse(BaseModel):
    id: str
    source_id: str
    file_name: str
    original_file_name: str
    file_type: str
    file_size: int
    processing_status: FileStatus
    error_message: str | None
    total_chunks: int
    chunks_embedded: int
    pages: int | None = Field(description="Ours, as are the next three.")
    pages_read: int
    empty_pages: int = Field(description="Those with no text, such as scans.")
    lines: int
    content: str | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, file: File, content: str | None = None) -> "FileResponse":
        return cls(
            **dict(file),
            source_id=file.folder_id,
            file_name=file.name,
            original_file_name=file.original_name,
            file_type=file.media_type,
            file_size=file.size,
            processing_status=file.status,
            error_message=file.error,
            total_chunks=file.chunks,
            content=content,
        )


class AgentFile(BaseModel):
    id: str
    file_id: str
    file_name: str
    folder_id: str
    folder_name: str
    is_open: bool
    start_line: int | None = None
    end_line: int | None = None
    last_accessed_at: datetime | None = None
    visible_content: str | None = Field(None, description="A small context window may show less.")


class AgentFilePage(BaseModel):
    files: list[AgentFile]
    next_cursor: str | None
    has_more: bool
