"""What AWS's regions, and the servers that speak its protocol, each ask for."""

import base64
import hashlib
import secrets
from urllib.parse import urlsplit

import botocore.session
import pytest
from botocore.config import Config

from objds.errors import AccessError, ConfigError, StoreError
from objds.store import Range
from objds.store.s3.signer import Request, Signer
from objds.store.settings import BucketSettings
from tests.support.command import objds
from tests.support.minio import OwnServer
from tests.support.proxy import Proxy
from tests.support.stores import open_store

LARGE = [bytes(5 * 2**20), b"end"]


def aimed(host, bucket="data", **settings):
    """The URL and the region of a signed request, which is never sent."""
    signer = Signer(BucketSettings(host, True, bucket, access_key="a", secret_key="b", **settings))
    line, host_line = signer.head(Request("GET", "a b"), 1).decode().split("\r\n")[:2]
    assert host_line == f"Host: {signer.origin.host}"
    return signer.origin.host + line.split()[1], signer.region


def refuse(request, status, code):
    body = f"<Error><Code>{code}</Code></Error>".encode()
    request.reply = lambda _: (
        status,
        [("Content-Length", len(body))],
        b"" if request.method == "HEAD" else body,
    )


def use_fully(store):
    assert store.stat("small") is None
    assert store.create("small", b"x") and not store.create("small", b"y")
    store.put("empty", [])
    store.put("large", LARGE, part_size=1)
    assert store.get_ranges([Range("small", 0, 1), Range("large", 5 * 2**20, 3)]) == [b"x", b"end"]
    store.delete(["empty"])
    assert [info.key for info in store.objects("")] == ["large", "small"]


def test_aws_hosts_are_those_that_botocore_would_use():
    session = botocore.session.Session()
    for region in ("eu-west-1", "us-gov-west-1", "cn-north-1", "cn-northwest-1"):
        config = Config(s3={"addressing_style": "virtual"}, signature_version="s3v4")
        client = session.create_client(
            "s3", region, aws_access_key_id="a", aws_secret_access_key="b", config=config
        )
        for bucket in ("data", "with.dots", "Old_Bucket"):
            theirs = urlsplit(client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a b"}))
            assert aimed("s3.amazonaws.com", bucket, region=region) == (theirs.netloc + theirs.path, region)


@pytest.mark.parametrize(
    ("host", "url", "region"),
    [
        ("s3.amazonaws.com", "data.s3.ap-south-1.amazonaws.com", "ap-south-1"),
        ("s3-us-west-2.amazonaws.com", "data.s3.us-west-2.amazonaws.com", "us-west-2"),
        ("S3.US-WEST-2.amazonaws.com:443", "data.s3.us-west-2.amazonaws.com", "us-west-2"),
        ("s3-external-1.amazonaws.com", "data.s3.us-east-1.amazonaws.com", "us-east-1"),
        ("s3.cn-north-1.amazonaws.com.cn", "data.s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("s3.dualstack.eu-west-1.amazonaws.com", "data.s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3-fips-us-gov-west-1.amazonaws.com", "data.s3-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3-accelerate.amazonaws.com", "data.s3-accelerate.amazonaws.com", "ap-south-1"),
        (
            "bucket.vpce-1a.s3.us-east-2.vpce.amazonaws.com",
            "data.bucket.vpce-1a.s3.us-east-2.vpce.amazonaws.com",
            "us-east-2",
        ),
        ("s3-lb.eu-west-1.elb.amazonaws.com", "s3-lb.eu-west-1.elb.amazonaws.com/data", "eu-west-1"),
        ("0a1b.r2.cloudflarestorage.com", "0a1b.r2.cloudflarestorage.com/data", "auto"),
        ("0a1b.eu.r2.cloudflarestorage.com", "0a1b.eu.r2.cloudflarestorage.com/data", "auto"),
        ("cwobject.com", "data.cwobject.com", "ap-south-1"),
        ("oss-cn-shanghai.aliyuncs.com", "data.oss-cn-shanghai.aliyuncs.com", "ap-south-1"),
        ("minio.lab:9000", "minio.lab:9000/data", "ap-south-1"),
        ("[::1]:9000", "[::1]:9000/data", "ap-south-1"),
    ],
)
def test_hosts_and_regions(host, url, region, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    assert aimed(host) == (f"{url}/a%20b", region)


def test_addressing_can_be_chosen(tmp_path, monkeypatch):
    assert aimed("ceph.lab", addressing="virtual")[0] == "data.ceph.lab/a%20b"
    assert aimed("s3.amazonaws.com", addressing="path")[0] == "s3.us-east-1.amazonaws.com/data/a%20b"
    assert aimed("ceph.lab", "tenant:data")[0] == "ceph.lab/tenant%3Adata/a%20b"
    (tmp_path / "config").write_text("[profile lab]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert aimed("ceph.lab", profile="lab")[0] == "data.ceph.lab/a%20b"
    assert aimed("127.0.0.1:1", profile="lab")[0] == "127.0.0.1:1/data/a%20b"
    with pytest.raises(ConfigError, match="host name"):
        aimed("127.0.0.1:1", addressing="virtual")


def test_s3_express_is_refused_by_name():
    with pytest.raises(ConfigError, match="S3 Express"):
        aimed("s3.amazonaws.com", "data--usw2-az1--x-s3")


def test_a_server_that_demands_virtual_hosts_gets_them(minio_program, tmp_path):
    def demand(request):
        if not request.headers["host"].startswith(f"{server.bucket}."):
            refuse(request, 400, "PathStyleRequestNotAllowed")

    with OwnServer(tmp_path, MINIO_DOMAIN="s3.localhost") as server, Proxy(server.location()) as proxy:
        proxy.hook(demand, times=None)
        named = proxy.location | {"endpoint": proxy.endpoint.replace("127.0.0.1", "s3.localhost")}
        use_fully(open_store(named))
        assert open_store(named).get_many(["small"] * 5, 1) == [b"x"] * 5
        proxy.log.clear()
        assert open_store(named, addressing="virtual").get("small", 1) == b"x"
        assert len(proxy.log) == 1
        with pytest.raises(StoreError, match="wants the bucket in the host's name"):
            open_store(named, addressing="path").get("small", 1)


@pytest.mark.parametrize("bucket", ["Old_Bucket", "tenant:bucket"])
def test_a_name_that_only_other_servers_allow_reaches_the_server(faulty, proxy, bucket):
    proxy.answer(200, b"x", path=f"^/{bucket}/")
    assert open_store(proxy.location, bucket=bucket).get("key", 1) == b"x"


def test_a_bucket_with_object_lock_gets_checksums_and_others_do_not(faulty, proxy):
    def demand(request):  # MinIO doesn't, where AWS and Backblaze do.
        if (
            request.headers.get("content-md5")
            != base64.b64encode(hashlib.md5(request.body).digest()).decode()
        ):
            refuse(request, 400, "InvalidRequest")

    faulty.child("other").put("key", [b"x"])
    assert "content-md5" not in proxy.log[0].headers
    proxy.hook(demand, method="PUT", times=None)
    use_fully(faulty)
    assert [request.status for request in proxy.log].count(400) == 1
    open_store(proxy.location).put("large", LARGE, part_size=1)
    proxy.status(400, "InvalidRequest", method="PUT", times=None)
    with pytest.raises(StoreError, match="InvalidRequest"):
        faulty.put("key", [b"x"])


def test_requester_pays(proxy):
    def demand(request):
        signed = "x-amz-request-payer" in request.headers["authorization"]
        if not signed or request.headers["x-amz-request-payer"] != "requester":
            refuse(request, 403, "AccessDenied")

    proxy.hook(demand, times=None)
    use_fully(open_store(proxy.location, requester_pays=True))
    with pytest.raises(AccessError, match="requester_pays=True"):
        open_store(proxy.location).get("small", 1)


def test_a_kms_key_encrypts_every_kind_of_upload(tls_server, tls):
    use_fully(open_store(tls, kms_key="lab-key"))
    for key in ("small", "large"):
        found = tls_server.client.stat_object(bucket_name=tls["bucket"], object_name=f"{tls['prefix']}/{key}")
        assert found.metadata["x-amz-server-side-encryption-aws-kms-key-id"].endswith("lab-key")
    assert open_store(tls).get("small", 1) == b"x"
    with pytest.raises(StoreError, match="kms_key="):
        open_store(tls, timeout=5, kms_key=secrets.token_hex(4)).put("other", [b"x"])


def test_the_command_gives_each_option_to_its_side_of_a_copy(monkeypatch):
    def copy_dataset(source, destination, **_):
        sides.extend([source, destination])
        raise ConfigError("seen")

    sides = []
    monkeypatch.setattr("objds.cli.changing.copy_dataset", copy_dataset)
    options = ["--endpoint", "127.0.0.1:1", "--anonymous", "--requester-pays", "--kms-key", "k"]
    objds("cp", "s3://public/d", "s3://ours/", *options, status=1)
    objds(
        "cp", "s3://public/d", "gs://ours/d", *options, "--to-endpoint", "127.0.0.1:2", "--to-iam", status=1
    )
    assert [(one.endpoint, one.credentials, one.requester_pays, one.kms_key) for one in sides] == [
        ("127.0.0.1:1", "anonymous", True, None),
        ("127.0.0.1:1", None, True, "k"),
        ("127.0.0.1:1", "anonymous", True, None),
        ("127.0.0.1:2", "iam", False, "k"),
    ]
