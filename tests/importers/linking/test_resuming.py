"""An interrupted link goes on where it stopped, in every format."""

import pytest

from objds import DataConfig, link
from objds.errors import UnavailableError
from tests.support.command import stored_keys
from tests.support.linkable import WRITERS, assert_as_imported, write_source


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_no_finished_shard_is_linked_twice(tmp_path, proxy, kind):
    config = DataConfig(**proxy.location, dataset_name="d", max_object_size=1024)
    source, stored, broken = write_source(kind, tmp_path), [], [True]

    def fail_late(request):
        if broken and len(stored) >= 4:
            request.fail(500)
        else:
            stored.append(request)

    proxy.hook(fail_late, method="PUT", path="/shards/", times=None)
    with pytest.raises(UnavailableError):
        link(source, config, workers=1, timeout=0.5)
    broken.clear()
    link(source, config, workers=1)
    assert len(stored) == len(stored_keys(config, "shards")) > 4
    assert_as_imported(source, config)
