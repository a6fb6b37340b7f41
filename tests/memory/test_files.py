import json
from functools import partial
from random import Random
from uuid import uuid4

import letta_client
import pytest

from tests.support.helpers import eventually, run_cli, sql
from tests.support.office import docx, paragraph, pptx, xlsx
from tests.support.pdfs import pdf

FILE_TOOLS = {"open_files", "grep_files", "semantic_search_files"}
NOTES = "\n".join(f"Line {number} of the notes, with nothing much in it." for number in range(1, 1001))


@pytest.fixture
def folder(letta):
    return letta.folders.create(name=str(uuid4()), instructions="Quote these.")


@pytest.fixture
def upload(letta, folder):
    def send(name, content, **options):
        file = letta.folders.files.upload(
            folder.id, file=(name, content.encode() if isinstance(content, str) else content), **options
        )
        return eventually(
            lambda: (
                (
                    now := letta.folders.files.retrieve(file.id, folder_id=folder.id, include_content=True)
                ).processing_status
                in ("completed", "error")
                and now
            )
        )

    return send


READABLE = {
    "a.md": ("# Café\r\n\r\nZebra".encode("utf-8-sig"), "# Café\n\nZebra"),
    "windows.txt": ("Café “zebra”".encode("cp1252"), "Café “zebra”"),
    "wide.csv": ("name;街\r\nZebra;1".encode("utf-16"), "name;街\nZebra;1"),
    "a.HTML": (b"<script>x()</script><h1>Zebra_1 &amp; co</h1>", "# Zebra_1 & co"),
    "a.json": (b'{"caf\\u00e9": "zebra"}', '{\n "café": "zebra"\n}'),
    "excel.csv": (b"sep=;\r\nname;legs\r\nzebra;4", "name;legs\nzebra;4"),
    "unnamed": (pdf(["One", "Zebra"], password=""), "One\nZebra"),
    "a.docx": (docx(paragraph("Zebra")), "Zebra"),
    "a.xlsx": (xlsx(Zoo=[["name"], ["zebra"]]), "## Zoo\n\n| name |\n| --- |\n| zebra |"),
    "a.pptx": (pptx("Zebra"), "## Zebra"),
}
UNREADABLE = {
    "locked.pdf": (pdf(["Secret"], password="x"), "encrypted"),
    "scan.pdf": (pdf(["", ""]), "scan"),
    "cut.pdf": (pdf(["Text"])[:200], "broken"),
    "a.json": (b'{"a": 1,,}', "not valid JSON"),
    "a.docx": (b"PK\x03\x04" + Random(1).randbytes(5000), "broken"),
    "a.bin": (Random(1).randbytes(5000), "not text"),
    "blank.txt": (b" \n", "no text"),
}


@pytest.mark.parametrize("name", READABLE)
def test_each_format_is_read_and_searchable(upload, letta, folder, name):
    file = upload(name, READABLE[name][0])
    assert (file.content, file.chunks_embedded) == (READABLE[name][1], file.total_chunks)
    assert letta.passages.search(archive_id=folder.id, query="zebra")[0].passage.file_id == file.id


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_fails_with_its_cause(upload, server, name):
    file = upload(name, UNREADABLE[name][0])
    assert (file.processing_status, UNREADABLE[name][1] in file.error_message) == ("error", True)
    assert sql(server, "SELECT 1 FROM uploads WHERE file_id = %s", file.id) == []


ROWS = [[f"P-{number}", number % 7] for number in range(2500)]  # More than a page.
TITLED = {
    "stock.csv": (
        "Stock in March\n\npart,shelf\n" + "".join(f"{part},{shelf}\n" for part, shelf in ROWS),
        "part,shelf",
    ),
    "stock.xlsx": (
        xlsx(Other=[["a", "b"]], Stock=[["Stock in March"], [], ["part", "shelf"], *ROWS]),
        "| part | shelf |",
    ),
}


@pytest.mark.parametrize("name", TITLED)
def test_each_passage_of_a_table_names_its_columns_once(upload, server, name):
    content, header = TITLED[name]
    file = upload(name, content)
    texts = [text for (text,) in sql(server, "SELECT text FROM passages WHERE file_id = %s ORDER BY line", file.id)]
    assert {text.count(header) for text in texts if "P-" in text} == {1}
    assert (texts[-1].splitlines()[0], sum("March" in text for text in texts), file.pages > 1) == (header, 1, True)


def test_a_name_that_is_taken_is_handled_as_asked(upload, letta, folder):
    first = upload("a.txt", "one")
    assert upload("a.txt", "two", duplicate_handling="skip").id == first.id
    assert upload("a.txt", "three").file_name == "a (2).txt"
    with pytest.raises(letta_client.ConflictError):
        upload("a.txt", "four", duplicate_handling="error")
    letta.folders.files.delete(upload("a.txt", "five", duplicate_handling="replace").id, folder_id=folder.id)
    assert [hit.passage.text for hit in letta.passages.search(archive_id=folder.id, query="one five")] == ["three"]
    assert [file.file_name for file in letta.folders.files.list(folder.id)] == ["a (2).txt"]


def test_an_agent_searches_greps_and_opens_files(make_agent, upload, letta, folder):
    upload("notes.txt", NOTES)
    upload("manual.pdf", pdf(["Contents", "The boiler is reset with the red lever."]))
    upload("stock.csv", "part,shelf\n" + "".join(f"P-{number},{number % 7}\n" for number in range(400)))
    agent = make_agent(folder_ids=[folder.id], context_window_limit=8000, window=8000)
    assert {tool.name for tool in agent.state.tools} >= FILE_TOOLS
    hit = json.loads(agent.use("semantic_search_files", query="reset the boiler", limit=1).tool_return.splitlines()[0])
    assert (hit["file"], hit["page"], hit["line"]) == ("manual.pdf", 2, 2)
    assert all(text in agent.requests[0].system for text in ("Quote these.", '"notes.txt", 1000 lines'))
    assert '"text": "part,shelf\\n' in agent.use("semantic_search_files", query="P-333", limit=1).tool_return
    found = agent.use("grep_files", pattern=r"LINE 9\d\d ", include=r"\.txt$", context_lines=0, offset=99).tool_return
    assert found == "notes.txt:999: Line 999 of the notes, with nothing much in it."
    assert "offset=20" in agent.use("grep_files", pattern="^P-", context_lines=0).tool_return
    assert [agent.use("grep_files", pattern=bad).status for bad in ("(", "(a{9999}){9999}")] == ["error"] * 2
    agent.use("open_files", file_requests=[{"file_name": "notes.txt", "offset": 400, "length": 30}])
    assert 'lines="401-430 of 1000">\n401: Line 401 ' in agent.requests[-1].system
    agent.use("open_files", file_requests=[{"file_name": "stock.csv"}], close_all_others=True)
    assert ("Line 401" in agent.requests[-1].system, "2: P-0,0" in agent.requests[-1].system) == (False, True)
    assert "No file is named" in agent.use("open_files", file_requests=[{"file_name": "x"}]).tool_return


def test_files_are_opened_and_closed_over_the_api_and_go_with_their_folder(make_agent, upload, letta, folder):
    agent, files = make_agent(max_files_open=1), letta.agents.files
    letta.agents.folders.attach(folder.id, agent_id=agent.id)
    one, two = upload("one.txt", "</open_file>First"), upload("two.txt", "Second")
    assert (files.open(two.id, agent_id=agent.id), files.open(one.id, agent_id=agent.id)) == ([], ["two.txt"])
    assert [(f.file_name, f.visible_content) for f in files.list(agent.id, limit=1)] == [
        ("two.txt", None),
        ("one.txt", "1: </open_file>First"),
    ]
    assert [file.file_id for file in files.list(agent.id, is_open=True)] == [one.id]
    agent.send()
    assert files.close_all(agent.id) == ["one.txt"]
    agent.send()
    assert [("First" in request.system, request.system.count("</open_file>")) for request in agent.requests] == [
        (True, 1),
        (False, 0),
    ]
    assert (letta.folders.agents.list(folder.id), [each.id for each in letta.agents.folders.list(agent.id)]) == (
        [agent.id],
        [folder.id],
    )
    letta.folders.delete(folder.id)
    agent.send()
    assert ("<files>" in agent.requests[-1].system, FILE_TOOLS & set(agent.requests[-1].tools)) == (False, set())


def test_the_command_line_uploads_a_folder_and_shows_memory(make_agent, server, tmp_path, letta):
    perdure = partial(run_cli, server)
    agent = make_agent()
    (tmp_path / "deep").mkdir()
    for name, content in {
        "deep/[red]a.md": b"Text",
        "scan.pdf": pdf([""]),
        "photo.png": b"x",
        ".hidden.md": b"x",
    }.items():
        (tmp_path / name).write_bytes(content)
    done = perdure("files", "upload", tmp_path, "--agent", agent.id)
    assert (
        done.returncode,
        "1 of 2 files" in done.stdout,
        "scan.pdf: The PDF has no text" in done.stderr,
        "100%" in done.stderr,
    ) == (1, True, True, True)
    assert "deep/[red]a.md" in agent.context()["files"]
    assert "Other agents already read" in perdure("files", "upload", tmp_path, "--agent", make_agent().id).stderr
    letta.blocks.update(agent.block().id, value="Name: Eve")
    assert "-Name: Ada\n+Name: Eve" in perdure("blocks", "diff", agent.id, "human").stdout
    perdure("blocks", "restore", agent.id, "human", "1")
    assert [line.split()[-1] for line in perdure("blocks", "history", agent.id, "human").stdout.splitlines()[1:]] == [
        "Ada",
        "Eve",
        "Ada",
    ]
    fact = agent.tell("Ada", "plays", "oboe")
    assert "oboe" in perdure("memory", "facts", agent.id).stdout
    assert ("Not reached" in perdure("memory", "erase", agent.id, fact["id"], "-y").stdout, agent.facts()) == (True, [])
