"""The examples and the installed package, end to end."""

import os
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import ROOT, aws_variables, run, run_python


def accuracy(output):
    return float(output.rpartition("accuracy: ")[2])


@pytest.mark.slow
def test_the_demo_trains_from_minio(minio):
    output = run_python(ROOT / "examples/digits.py", "--endpoint", minio.endpoint, **aws_variables(minio))
    assert "saved 1500 rows to s3://objds/digits@" in output
    assert accuracy(output) > 0.85


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir() and not os.environ.get("CI"),
    reason="needs the package dataset-fashion-mnist",
)
def test_fashion_mnist_reads_back_and_trains(minio):
    example = ROOT / "examples/fashion_mnist.py"
    output = run_python(example, "--endpoint", minio.endpoint, "--epochs", 1, **aws_variables(minio))
    assert "60000 rows, identical in cached and index mode" in output
    assert accuracy(output) > 0.78


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_elsewhere(source, tmp_path):
    if source == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
        assert requirement.name.endswith("py3-none-any.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run_python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        requirement,
    )
    (tmp_path / "demo.py").write_text(
        (ROOT / "examples/digits.py").read_text() + "import objds; print(objds.__file__)"
    )
    # -S leaves out the editable install, and the path keeps the other packages.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    *output, imported = run_python("-S", "demo.py", cwd=tmp_path, PYTHONPATH=path).splitlines()
    assert accuracy(output[-1]) > 0.85
    assert Path(imported).is_relative_to(tmp_path)
    assert (tmp_path / "site/objds/py.typed").exists()
    assert "verify" in run(tmp_path / "site/bin/objds", "--help", cwd=tmp_path, PYTHONPATH=path)


def test_saving_and_reading_arrays_imports_no_framework(tmp_path):
    program = f"""
import sys, objds
config = objds.DataConfig({str(tmp_path)!r}, dataset_name="d", attributes=("x", "int8", ()))
with objds.DataSaver(config) as saver:
    saver({{"x": [4]}})
print(objds.Reader(config)[0]["x"], sorted({{"torch", "jax"}} & set(sys.modules)))
"""
    assert run_python("-c", program).strip() == "4 []"


def modules_of_extras():
    """The top-level modules of the packages that only an extra asks for."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for lines in project["optional-dependencies"].values() for line in lines]
    packages = {canonicalize_name(Requirement(line).name) for line in lines} - {"objds"}
    owners = metadata.packages_distributions()
    return {module for module in owners if packages & set(map(canonicalize_name, owners[module]))}


@pytest.mark.slow
def test_importing_objds_loads_no_extra():
    # What the required packages load by themselves, where they find it, is not ours.
    program = """
import sys, h5py, numcodecs, tables, torch, urllib3
before = set(sys.modules)
import objds, objds.cli, objds.torch
for name in objds.__all__:
    getattr(objds, name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    loaded, extras = set(run_python("-c", program).split()), modules_of_extras()
    assert "objds" in loaded and {"PIL", "pyarrow", "jax"} <= extras
    assert not loaded & extras


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "extra"), [("objds.jax", "jax"), ("objds.torch.transformers", "transformers")]
)
def test_a_module_without_its_extra_gives_the_line_to_install(module, extra):
    program = f"""
import sys, objds
sys.modules[{extra!r}] = None
try:
    import {module}
except objds.errors.MissingExtraError as error:
    print(error)
"""
    assert run_python("-c", program).strip().endswith(f'pip install "objds[{extra}]"')
