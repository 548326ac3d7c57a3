"""No error advises opening a version that `gc` has removed."""

import pytest

import objds
from objds import DataEditor, Mix, Reader
from objds.errors import ConfigError
from tests.support.command import objds_json
from tests.support.numbered import save_numbered


@pytest.mark.parametrize("source", [Reader, lambda *given, **options: Mix({"a": Reader(*given, **options)})])
@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_state_of_a_removed_version(folder_location, source, is_tagged):
    config = save_numbered(folder_location, 40, 10)
    state = source(config).batches(4).state_dict()
    if is_tagged:
        objds.tag(config, "kept")
    with DataEditor(config) as edit:
        edit.delete([3])
    objds.compact(config, shuffle=True)
    with pytest.raises(ConfigError, match="version=1"):
        source(config).batches(4).load_state_dict(state)

    objds_json("gc", config, "--keep-versions", "1", "--older-than", "0", "--yes")
    with pytest.raises(ConfigError, match="version=1" if is_tagged else "has removed its version, 1"):
        source(config).batches(4).load_state_dict(state)
    if is_tagged:
        source(config, version=1).batches(4).load_state_dict(state)
