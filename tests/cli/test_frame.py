import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import environment, objds, objds_json
from tests.support.numbered import save_numbered

WITH_A_LOCATION = ["ls", "info", "log", "head", "verify", "pull", "rm", "gc"]


def test_no_command_imports_torch(folder_location, tmp_path):
    config = save_numbered(folder_location, 2, 2)
    commands = [[name, config.url, *["--dry-run"] * (name == "rm")] for name in WITH_A_LOCATION]
    commands += [["cp", config.url, str(tmp_path / "copy")], ["cache", "ls"]]
    script = (
        f"import sys, objds.cli\nfor words in {commands}: assert not objds.cli.main(words, standalone_mode=False)\n"
        "import objds.samplelog\nassert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=120)


def test_the_program_shows_a_warning_in_words_until_its_last_thread_ends():
    script = """
import threading, warnings, objds.cli
try:
    objds.cli.main(["cache", "ls"])
finally:
    threading.Thread(target=warnings.warn, args=["A late word."]).start()
"""
    ended = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=120)
    assert ended.stderr.endswith(b"Warning: A late word.\n") and b"UserWarning" not in ended.stderr


def test_ctrl_c_ends_a_waiting_command(proxy):
    config = save_numbered(proxy.location, 2, 2)
    gate = proxy.block(method="GET", path="/shards/")
    with subprocess.Popen(
        [sys.executable, "-m", "objds", "verify", config.url],
        env=os.environ | environment(config),
        stderr=subprocess.PIPE,
        # A test run in the background has this signal ignored, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            gate.wait()
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=30)[1], process.returncode) == (b"Interrupted.\n", 130)
        finally:
            process.kill()


@pytest.mark.parametrize("command", WITH_A_LOCATION)
def test_wrong_locations_get_one_line_and_make_nothing(command, tmp_path):
    (tmp_path / "file").touch()
    for location in (
        tmp_path / "absent",
        tmp_path / "file",
        "hdfs://bucket/name",
        "s3://",
        "s3://not valid/x",
    ):
        printed = objds(command, location, status=1)
        assert printed.stderr.startswith("Error: ") and printed.output.count("\n") == 1
    objds(command, "", status=2)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        (["info", "--additional", "mode=train"], 2, "JSON object"),
        (["info", "--additional", '{"mode": "train"}'], 1, "Near it: 'numbered'"),
        (["info", "--version", "9"], 1, "latest is 1"),
        (["info", "--timeout", "nan"], 1, "seconds"),
        (["head", "-c", "label"], 1, "names 'label'"),
        (["gc", "--older-than", "7"], 2, "with a unit"),
        (["gc", "--keep-versions", "0"], 2, "--keep-versions"),
    ],
)
def test_wrong_options(folder_location, words, status, reason):
    assert reason in objds(*words, save_numbered(folder_location, 1, 2), status=status).stderr


def test_a_server_beside_local_paths_is_refused(folder_location, tmp_path, monkeypatch):
    config = save_numbered(folder_location, 1, 2)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.zeros(3))
    for words in (
        ["import", "x.npy", "bucket/name", "--endpoint"],
        ["cp", config, "bucket/name", "--endpoint"],
        ["cp", config, "bucket/name", "--to-endpoint"],
        ["rm", config, "--yes", "--endpoint"],
    ):
        assert "is a local path" in objds(*words, "127.0.0.1:9000", status=2).stderr
    assert config.get_length and not Path("bucket").exists()


def test_the_server_and_keys_come_from_options_variables_or_a_profile(s3_location):
    config = save_numbered(s3_location, 3, 2)
    keys = f"aws_access_key_id = {config.access_key}\naws_secret_access_key = {config.secret_key}\n"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[profile keys]\n{keys}[profile whole]\n{keys}endpoint_url = http://{config.endpoint}\n"
    )
    endpoint = ("--endpoint", config.endpoint)
    assert objds_json("info", config.url, *endpoint, "--profile", "keys")["rows"] == 3
    # Looked at before any request, which must not go to the default server.
    assert config.replace(endpoint=None, profile="whole").endpoint == config.endpoint
    assert objds_json("info", config.url, "--profile", "whole")["rows"] == 3
    assert "'other'" in objds("info", config.url, *endpoint, "--profile", "other", status=1).stderr
    wrong = config.replace(secret_key="not-the-secret")
    for command in WITH_A_LOCATION:
        assert "not-the-secret" not in objds(command, wrong, status=1).output
        assert "bucket" in objds(command, config.replace(bucket="no-such-bucket"), status=1).stderr
