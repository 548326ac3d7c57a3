"""A private certificate authority, for a MinIO that serves TLS."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_AUTHORITY = "objds test CA"


def make_certificates(folder, strict=True):
    """Fill `folder`/certs with a certificate for 127.0.0.1, and return the path of its authority's.

    Without `strict`, the authority states no key usage, like one from `openssl req -x509`.
    """
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certs = folder / "certs"
    certs.mkdir(parents=True)
    (certs / "public.crt").write_bytes(_certify("server", server, authority, [loopback]))
    (certs / "private.key").write_bytes(
        server.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    extensions = [x509.BasicConstraints(ca=True, path_length=None), *[signs_certificates] * strict]
    (folder / "ca.pem").write_bytes(_certify(_AUTHORITY, authority, authority, extensions))
    return str(folder / "ca.pem")


def _certify(name, key, authority, extensions):
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False
        )
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(authority, hashes.SHA256()).public_bytes(_PEM)
