"""Runs the code blocks of the manual: a page's blocks in order, in one empty folder, beside a real MinIO."""

import os
import re
import sys

import pytest

from tests.support.minio import OwnServer
from tests.support.programs import ROOT, aws_variables, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def program_of(page):
    steps = [
        code if language == "python" else f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)"
        for language, code in BLOCK.findall(page.read_text())
        if language in ("python", "sh")
    ]
    return "\n".join(steps)


@pytest.fixture(scope="module")
def server(minio_program, tmp_path_factory):
    """The pages use everyday names, which must not meet other tests' datasets."""
    with OwnServer(tmp_path_factory.mktemp("docs")) as running:
        yield running


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.name)
def test_the_blocks_of_a_page_run(page, server, tmp_path):
    (tmp_path / "page.py").write_text(program_of(page))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    run_python("page.py", cwd=tmp_path, PATH=path, **aws_variables(server))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_block_escapes(page):
    text = page.read_text()
    assert {language for language, _ in BLOCK.findall(text)} <= {"python", "sh", "text"}
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
