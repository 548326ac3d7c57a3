import re

from tests.support.minio import ENVIRONMENT, ROOT

# With each ${NAME:-default} at its default.
COMPOSE = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / "docker-compose.yml").read_text())


def test_the_tests_server_has_the_settings_of_the_compose_file():
    assert dict(re.findall(r'^ +(MINIO_\w+): "?(\w+)"?$', COMPOSE, re.MULTILINE)) == ENVIRONMENT


def test_compose_publishes_ports_on_loopback_only():
    published = re.findall(r"^ +- (\S*\d+:\d+)$", COMPOSE, re.MULTILINE)
    assert published == ["127.0.0.1:9000:9000", "127.0.0.1:9001:9001"]
