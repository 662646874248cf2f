"""Who the review station admits. Every server here is the test's own, on loopback."""

import socket
import ssl

import httpx
import pytest
import trustme
from helpers import run
from stations import Reviewer, station

from cervscan.review.accounts import set_account

PASSWORD = "a long password"


@pytest.fixture
def accounts(tmp_path):
    set_account(tmp_path / "accounts.json", "Ada", PASSWORD)
    return tmp_path / "accounts.json"


def test_only_the_link_of_this_start_admits(results):
    with station(results) as (earlier, _):
        pass
    with station(results) as (link, _):
        origin, _, secret = link.partition("/?token=")
        assert (
            origin.startswith("http://127.0.0.1:") and len(secret) >= 32 and secret not in earlier
        )
        slide = Reviewer(link).open("calm.tiff")
        stranger = slide.reviewer = Reviewer(f"{origin}/?token={earlier.partition('=')[2]}")
        answers = [
            *map(stranger.get, ("/", "/conclusions.csv", slide.values["link"], "/sign-in")),
            *(slide.get("tile/0/0/0/0"), slide.sign("NILM"), stranger.post("/sign-in")),
        ]
        assert {each.status_code for each in answers} == {401}


def test_other_hosts_origins_paths_and_sizes_are_refused(results):
    with station(results) as (link, _):
        reviewer = Reviewer(link)
        slide = reviewer.open("calm.tiff")
        assert reviewer.get("/", headers={"host": "other.invalid"}).status_code == 400
        for path in ("/static/..%2Fapp.py", "/slide/calm.tiff", "/reviews.sqlite", "/index.html"):
            assert reviewer.get(path).status_code == 404
        assert reviewer.post("/import", content=iter([b"{}"])).status_code == 413
        assert slide.get("picture", id="", box="0,0,90000,90000").status_code == 400
        assert slide.post("decisions", [{"id": "x"}]).status_code == 400
        for origin in ("http://other.invalid", "http://127.0.0.1:1", "null"):
            reviewer.headers["origin"] = origin
            assert slide.sign("NILM").status_code == 403
        del reviewer.headers["origin"]
        assert slide.sign("NILM").status_code == 403
        page = reviewer.get("/")
        assert "Signed 0" in page.text and "<b>16" not in page.text and "<i>urgent" not in page.text
        assert "default-src 'self'" in page.headers["content-security-policy"]


def test_another_address_needs_accounts_and_tls(results, accounts, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)  # so a broken guard cannot listen
    for options in (
        ["--host=0.0.0.0"],
        ["--host=0.0.0.0", f"--accounts={accounts}"],
        ["--host=0.0.0.0", "--certificate=lab.pem"],
        ["--proxy=https://lab.invalid"],
    ):
        assert "patients' data" in run("review", results, *options, expect=1)
    proxy = ["--proxy=http://lab.invalid", f"--accounts={accounts}"]
    assert "https://NAME" in run("review", results, *proxy, expect=1)


def test_accounts_over_tls(results, accounts, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(tmp_path / "lab.pem")
    assert PASSWORD not in accounts.read_text() and "$argon2id$" in accounts.read_text()
    assert accounts.stat().st_mode & 0o077 == 0
    with station(results, "--accounts", accounts, "--certificate", tmp_path / "lab.pem") as (
        link,
        _,
    ):
        reviewer = Reviewer(link, verify=trust)

        def log_in(name, password):
            answer = reviewer.post("/sign-in", data={"name": name, "password": password})
            return answer.headers.get("set-cookie", "").lower()

        assert link.startswith("https:") and reviewer.get("/").status_code == 401
        assert not any(log_in(*each) for each in (("Ada", "wrong"), ("Ben", PASSWORD), ("", "")))
        assert {"secure", "httponly"} <= set(log_in("ada", PASSWORD).split("; "))
        reviewer.open("calm.tiff").sign("NILM")
        assert "NILM (Ada)" in reviewer.get("/conclusions.csv").text
        reviewer.post("/leave")
        assert reviewer.get("/").status_code == 401
        assert log_in("Ada", PASSWORD) and reviewer.get("/").status_code == 200
        run("account", accounts, "Ada", "--remove")
        assert reviewer.get("/").status_code == 401


def test_behind_a_proxy_only_its_origin_may_post(results, accounts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--accounts", accounts, "--proxy=https://lab.invalid", "--port", port]
    with station(results, *options) as (link, _):
        assert link == "https://lab.invalid/"
        for origin, status in ((link[:-1], 303), (f"http://127.0.0.1:{port}", 403)):
            answer = httpx.post(
                f"http://127.0.0.1:{port}/sign-in",
                data={"name": "Ada", "password": PASSWORD},
                headers={"host": "lab.invalid", "origin": origin},
                trust_env=False,
            )
            assert answer.status_code == status
