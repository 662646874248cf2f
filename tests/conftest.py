import os
import shutil
from pathlib import Path

import hypothesis
import pytest

import cervscan
from cervscan.slides.synthetic import draw_smear, write_slide
from cervscan.training import finishing, run

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Two tests run at once, and PyTorch crawls if it has more threads than there are free cores.
# This reaches the processes that run the tests, as they start later.
os.environ["OMP_NUM_THREADS"] = "1"
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """The cut-offs of whoever runs the tests are neither read nor changed."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("settings"))


def pytest_runtest_setup(item):
    """Exporting a trained model and comparing it take longer than most tests' training."""
    run.finish = finishing.finish if item.get_closest_marker("whole_run") else unfinished


def unfinished(plan, info, report):
    return finishing.Trained(plan.settings.output / "model.safetensors", info, None)


@pytest.fixture(scope="session")
def data():
    """The folder of real data. Tests that need it are skipped without it."""
    if not os.environ.get("CERVSCAN_TEST_DATA"):
        pytest.skip("CERVSCAN_TEST_DATA is not set")
    return Path(os.environ["CERVSCAN_TEST_DATA"])


@pytest.fixture(scope="session")
def screener():
    return cervscan.Screener(device="cpu")


@pytest.fixture(scope="session")
def smear():
    """Synthetic pixels at 0.5 µm/px, the nuclei in them, and which of those are abnormal."""
    return draw_smear(1024, 8)


@pytest.fixture(scope="module")
def field(smear):
    return smear[0][200:800, 160:860].copy()


@pytest.fixture(scope="session")
def slide(smear, tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "smear.tiff"
    write_slide(path, smear[0])
    return path


@pytest.fixture(scope="session")
def screened(tmp_path_factory):
    """The results of synthetic slides: one urgent, one with few cells, one calm, one broken."""
    folder = tmp_path_factory.mktemp("day")
    write_slide(folder / "<i>urgent #1.tiff", draw_smear(2560, 90)[0])
    write_slide(folder / "C27-0103.tiff", draw_smear(640, 5)[0])
    write_slide(folder / "calm.tiff", draw_smear(640, 0)[0])
    (folder / "broken.svs").write_text("junk")
    (cases := tmp_path_factory.mktemp("lab") / "cases.csv").write_text(
        "Accession,HPV\nC27-0103,<b>16</b>\nC27-0200,neg\n"
    )
    cervscan.detect_many(folder, folder / "out", cases=cases)
    return folder / "out"


@pytest.fixture
def results(screened, tmp_path):
    """A copy of `screened`, to review."""
    return shutil.copytree(screened, tmp_path / "results")


@pytest.fixture(scope="module")
def playwright():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(playwright, request):
    if not (program := shutil.which(request.param) or shutil.which(f"{request.param}-esr")):
        pytest.skip(f"{request.param} is not installed")
    options = {"chromium": {"args": ["--disable-quic"]}, "firefox": {"channel": "moz-firefox"}}
    with playwright[request.param].launch(executable_path=program, **options[request.param]) as it:
        yield it


@pytest.fixture
def page(browser):
    """A laptop's screen. A script's error, or a request to another computer, fails the test."""
    page, faults = browser.new_page(viewport={"width": 1366, "height": 768}), []
    local = ("file:", "data:", "blob:", "http://127.0.0.1:")
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
    yield page
    page.close()
    assert not faults
