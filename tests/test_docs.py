"""Runs the code blocks of the manual: a page's blocks in order, in one empty folder, beside a real MinIO."""

import importlib
import inspect
import os
import re
import sys

import pytest

from tests.support.minio import OwnServer
from tests.support.numbered import save_numbered
from tests.support.programs import ROOT, aws_variables, run, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The README's commands are in .ci/run, the SLURM script is run below, and the other blocks are diagrams.
RUN_ELSEWHERE = {"README.md": "text", "clusters.md": "bash", "format.md": "text", "architecture.md": "text"}

SRUN = """#!/bin/sh -e
for task in 0 1; do
    SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2 "$@"
done
"""
TRAIN = """
from objds import DataConfig
from objds.torch import DataLoader, Dataset
dataset = Dataset(DataConfig.from_url("./numbered"), cache_folder_path="cache")
for numbers, _ in DataLoader(dataset, 5, shuffle=True):
    print(*numbers.tolist())
"""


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


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.name)
def test_the_blocks_of_a_page_run(page, server, tmp_path):
    if "objds.torch.transformers" in program_of(page):
        pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")
    (tmp_path / "page.py").write_text(program_of(page))
    run_python("page.py", cwd=tmp_path, PATH=PATH, **aws_variables(server))


@pytest.mark.slow
def test_the_slurm_script_gives_each_task_its_share(tmp_path):
    save_numbered({"endpoint": tmp_path}, 40, 10)
    script = dict(BLOCK.findall((ROOT / "docs/clusters.md").read_text()))["bash"]
    for name, text in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1", "train.py": TRAIN}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    output = run("bash", "-ec", script, cwd=tmp_path, PATH=f"{tmp_path}{os.pathsep}{PATH}")
    assert sorted(map(int, output.split())) == list(range(40))


def leads_somewhere(page, target):
    name, _, anchor = target.partition("#")
    path = page.parent / name if name else page
    if not anchor or not path.exists():
        return path.exists()
    headings = re.findall("^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_block_escapes(page):
    text = page.read_text()
    assert {language for language, _ in BLOCK.findall(text)} <= {"python", "sh", RUN_ELSEWHERE.get(page.name)}
    targets = re.findall(r"\]\((?!https?:)([^)]+)", BLOCK.sub("", text))
    assert [target for target in targets if not leads_somewhere(page, target)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def signature_of(name, function):
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return name + str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.slow
def test_the_reference_has_every_public_name_with_its_signature():
    pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")
    reference = (ROOT / "docs/reference.md").read_text()
    rows = re.findall(r"^\| (?:`(objds[\w.]*)` )?\| `((\w+)\(.*\))` \|", reference, re.MULTILINE)
    assert len(rows) > 30
    for module_name, signature, name in rows:
        if module_name:
            module = importlib.import_module(module_name)
            assert [
                one for one in getattr(module, "__all__", []) if not re.search(rf"\b{one}[`(]", reference)
            ] == []
        assert signature == signature_of(name, getattr(module, name))
