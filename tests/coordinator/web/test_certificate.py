"""The certificate that `--http` makes for itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509

from hangwatch_coordinator.web.certificate import saved_certificate
from hangwatch_proto.errors import HangwatchError


@pytest.fixture(autouse=True)
def no_name_server(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda: "node.example.org")


def test_it_names_the_host_and_cannot_vouch_for_other_sites(tmp_path):
    saved_certificate(tmp_path, ["head"])
    certificate = x509.load_pem_x509_certificate((tmp_path / "https-cert.pem").read_bytes())
    extension = certificate.extensions.get_extension_for_class
    names = extension(x509.SubjectAlternativeName).value.get_values_for_type(x509.DNSName)
    assert {"hangwatch", "head", "localhost", "node.example.org"} <= set(names)
    assert not extension(x509.BasicConstraints).value.ca
    assert (tmp_path / "https-key.pem").stat().st_mode & 0o777 == 0o600


def test_coordinators_that_start_together_agree_on_it(tmp_path):
    def start(_):
        saved_certificate(tmp_path, [])
        return (tmp_path / "https-cert.pem").read_text()

    with ThreadPoolExecutor(8) as pool:
        [certificate] = set(pool.map(start, range(8)))
    assert (tmp_path / "https-key.pem").read_text().endswith(certificate)


def test_a_damaged_key_is_named_and_deleting_it_renews_both_files(tmp_path):
    saved_certificate(tmp_path, [])
    before = (tmp_path / "https-cert.pem").read_text()
    (tmp_path / "https-key.pem").write_text("junk")
    with pytest.raises(HangwatchError, match=r"https-key\.pem is not a key.*Delete it"):
        saved_certificate(tmp_path, [])
    (tmp_path / "https-key.pem").unlink()
    saved_certificate(tmp_path, [])
    assert (tmp_path / "https-cert.pem").read_text() != before


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HangwatchError, match="cannot keep the certificate of --http in"):
        saved_certificate(tmp_path / "file/state", [])
