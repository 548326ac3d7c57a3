"""Runs the objds command in this process, and looks at what a dataset's folder holds."""

import json
import os
import warnings

from click.testing import CliRunner

from objds import DataSaver, Reader
from objds.cli import main
from objds.cli.failures import show_warnings_plainly
from objds.maintain.inventory import PATTERNS
from tests.support.numbered import payload
from tests.support.programs import aws_variables


def environment(config):
    """The variables with which the command reaches this config's server."""
    return {} if config is None or config.bucket is None else aws_variables(config)


def objds(*words, using=None, status=0):
    """A config among the words stands for its URL, and gives the server and the keys."""
    configs = [word for word in words if hasattr(word, "bucket")]
    variables = {name: value for one in [*configs, using] for name, value in environment(one).items()}
    texts = [word.url if hasattr(word, "bucket") else os.fspath(word) for word in words]
    with warnings.catch_warnings():  # The program sets them for its whole process.
        show_warnings_plainly()
        result = CliRunner().invoke(main, texts, env=variables, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def objds_json(*words, **options):
    return json.loads(objds(*words, "--json", **options).stdout, parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def stored_keys(config, *folders):
    store = config.store()
    return [one.key for folder in folders or PATTERNS for one in store.objects(folder)]


def flip_a_byte(config, key, at=None):
    store = config.store()
    data = bytearray(store.get(key, 2**30))
    data[len(data) // 2 if at is None else at] ^= 1
    store.put(key, [data])


def numbered_rows(numbers):
    """A batch for the datasets of `save_numbered`."""
    return {"number": list(numbers), "payload": payload(list(numbers), 8)}


def save(config, numbers, **options):
    with DataSaver(config, **options) as saver:
        saver(numbered_rows(numbers))


def leave_orphans(config, numbers):
    """Upload the full shards of these rows, and fail before publishing."""
    saver = DataSaver(config)
    saver(numbered_rows(numbers))
    saver._uploader.finish()
    saver.__exit__(RuntimeError)


def read_numbers(config, **options):
    with Reader(config, **options) as reader:
        rows = reader[:]
    assert (rows["payload"] == payload(rows["number"], 8)).all()
    return rows["number"].tolist()
