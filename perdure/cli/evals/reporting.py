"""Writes an eval's results: a table, transcripts and JUnit XML."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from perdure.cli.evals.running import Verdict
from perdure.cli.screen import print_table, say

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    print_table(["case", "result", "seconds"], [[each.name, each.word, f"{each.seconds:.1f}"] for each in verdicts])
    for each in (each for each in verdicts if each.word != "pass"):
        say(f"\n{each.name}", "bold")
        for line in (*each.failures, *filter(None, [each.error])):
            say(f"  {line}", "red")
    say(f"\n{sum(each.word == 'pass' for each in verdicts)} of {len(verdicts)} passed.")


def write_transcript(verdict: Verdict, number: int, folder: Path) -> None:
    """Writes the transcript of a case that did not pass. `number` keeps cases with like names apart."""
    if verdict.transcript is not None:
        folder.mkdir(parents=True, exist_ok=True)
        kept = {"case": verdict.name, "failures": verdict.failures, "error": verdict.error, **verdict.transcript}
        name = "-".join([f"{number:02}", *re.findall(r"\w+", verdict.name[:60].lower())])
        (folder / f"{name}.json").write_text(json.dumps(kept, indent=2, ensure_ascii=False), encoding="utf-8")


def write_junit(verdicts: Sequence[Verdict], suite: str, path: Path) -> None:
    counts = {
        name: str(sum(each.word == word for each in verdicts))
        for name, word in (("failures", "FAIL"), ("errors", "ERROR"))
    }
    root = Element("testsuites")
    cases = SubElement(
        root,
        "testsuite",
        counts,
        name=suite,
        tests=str(len(verdicts)),
        time=f"{sum(each.seconds for each in verdicts):.3f}",
    )
    for each in verdicts:
        case = SubElement(
            cases, "testcase", classname=suite, name=_NOT_XML.sub("", each.name), time=f"{each.seconds:.3f}"
        )
        if lines := [_NOT_XML.sub("", line) for line in (*filter(None, [each.error]), *each.failures)]:
            SubElement(case, "error" if each.error else "failure", message=lines[0]).text = "\n".join(lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
