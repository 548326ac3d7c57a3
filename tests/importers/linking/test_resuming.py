"""An interrupted link goes on where it stopped, in every format."""

import pytest

from objds import DataConfig, link
from objds.errors import UnavailableError
from tests.support.command import stored_keys
from tests.support.linkable import WRITERS, assert_as_imported, write_source
from tests.support.linking import fail_after_shards
from tests.support.retries import giving_up_soon


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_no_finished_shard_is_linked_twice(tmp_path, proxy, kind):
    config = DataConfig(**proxy.location, dataset_name="d", max_object_size=1024)
    source = write_source(kind, tmp_path)
    stored, recover = fail_after_shards(proxy, 4)
    with giving_up_soon(), pytest.raises(UnavailableError):
        link(source, config, workers=1)
    recover()
    link(source, config, workers=1)
    assert len(stored) == len(stored_keys(config, "shards")) > 4
    assert_as_imported(source, config)
