"""The package as users get it: installed by pip, outside the checkout, where there is no PyTorch."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.checkpoint_tokenizers import write_byte_level

CHECKOUT = Path(__file__).resolve().parents[2]
WHEEL = os.environ.get("TAILRACE_TEST_WHEEL")
PYTHON = os.environ.get("TAILRACE_TEST_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not WHEEL, reason="TAILRACE_TEST_WHEEL names no wheel; scripts/test builds one")

ASK = """
import importlib.util, sys
from lmdeploy import pipeline, TurbomindEngineConfig
import tailrace
assert tailrace.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
pipe = pipeline(sys.argv[1], backend_config=TurbomindEngineConfig(session_len=8192))
print(pipe(["What is the capital of France?"])[0].text)
"""
SERVE = """
import sys, tailrace
from PIL import Image
from lmdeploy.vl import encode_image_base64, load_image
assert load_image("data:image/png;base64," + encode_image_base64(Image.new("RGB", (3, 2)))).size == (3, 2)
with tailrace.serve(sys.argv[1], "smol", server_port=0) as client:
    asked = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    for chunk in client.chat_completions_v1(**asked, temperature=0, stream=True, max_tokens=12):
        print(chunk["choices"][0]["delta"]["content"], end="")
    shape = {"type": "regex_schema", "regex_schema": "[0-9]{3}"}
    [whole] = client.chat_completions_v1(**asked, response_format=shape)
    assert whole["choices"][0]["message"]["content"].isdigit(), whole
    [refusal] = client.chat_completions_v1(**asked, top_p=2)
    assert refusal["param"] == "top_p", refusal
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([PYTHON, "-m", "venv", folder], check=True)
        [self.packages] = folder.glob("lib/python*/site-packages")

    def attempt(self, command, *words, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            [self.folder / "bin" / command, *words],
            cwd=self.folder,
            env=inherited | {"TAILRACE_DEVICE": "cpu"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def run(self, *words, **variables):
        result = self.attempt(*words, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def install(self, *words, **variables):
        return self.run("pip", "install", "--no-compile", *words, **variables)

    def uninstall(self, *names):
        self.run("pip", "uninstall", "--yes", *names)


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    """Only what the wheel declares."""
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.install(WHEEL)
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture
def environment(dependencies):
    dependencies.uninstall("tailrace", "lmdeploy")
    return dependencies


@pytest.fixture(scope="module")
def real_lmdeploy(dependencies):
    download = ["pip", "download", "--no-deps", "--only-binary=:all:", "--dest", "real", "lmdeploy"]
    result = dependencies.attempt(*download)
    if result.returncode and not os.environ.get("CI"):
        pytest.skip(f"LMDeploy's wheel cannot be had here: {result.stderr.strip()}")
    assert result.returncode == 0, result.stderr
    return next((dependencies.folder / "real").glob("*.whl"))


def assert_answers(environment, model):
    assert "Paris" in environment.run("python", "-c", ASK, model).stdout
    for command in ("tailrace", "lmdeploy"):
        assert environment.run(command, "--version").stdout.startswith("tailrace ")


def test_the_wheel_holds_the_package_and_nothing_else():
    names = {name for name in zipfile.ZipFile(WHEEL).namelist() if ".dist-info/" not in name and name[-1] != "/"}
    sources = {str(path.relative_to(CHECKOUT / "python")) for path in (CHECKOUT / "python").rglob("*.py")}
    assert {name for name in names if name.endswith(".py")} == sources
    assert {name.split("/")[0] for name in names} == {"tailrace", "lmdeploy.py"}
    assert sum(name.endswith(".so") for name in names) == 1


def test_the_wheel_answers(environment, smollm2):
    environment.install(WHEEL)
    assert_answers(environment, smollm2)


def test_the_oldest_libraries_that_we_admit_stay_and_serve(smollm2, tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    old = Environment(tmp_path)
    if old.packages.parent.name not in ("python3.10", "python3.11"):
        pytest.skip("the oldest libraries have no wheels for this Python")
    with zipfile.ZipFile(WHEEL) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    bounds = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*>=([\d.]+)[^;\n]*$", metadata, re.MULTILINE)
    assert len(bounds) == len(re.findall(r"^Requires-Dist: [^;\n]*$", metadata, re.MULTILINE)) > 10
    old.install("--only-binary=:all:", *(f"{name}=={version}" for name, version in bounds))
    assert re.search(r"^Successfully installed tailrace-\S+$", old.install(WHEEL).stdout, re.MULTILINE)
    assert_answers(old, smollm2)
    assert "Paris" in old.run("python", "-c", SERVE, smollm2).stdout


def test_the_oldest_tokenizers_that_we_admit_reads_what_today_s_writes(environment, tmp_path):
    write_byte_level(tmp_path)
    bound = re.search(r'"tokenizers>=([\d.]+)', (CHECKOUT / "pyproject.toml").read_text())[1]
    environment.install("--no-deps", "--only-binary=:all:", "--target", tmp_path / "old", f"tokenizers=={bound}")
    read = "import sys, tokenizers; tokenizers.Tokenizer.from_file(sys.argv[1]); print(tokenizers.__version__)"
    result = environment.run("python", "-c", read, tmp_path / "tokenizer.json", PYTHONPATH=str(tmp_path / "old"))
    assert result.stdout.startswith(bound)


def test_a_git_url_answers(environment, smollm2, tmp_path):
    """The repository is made from the sdist, which shows that nothing is missing from that."""
    build = [sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, CHECKOUT]
    subprocess.run(build, check=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".o", ".safetensors"))]
    subprocess.run(["tar", "-xf", sdist], cwd=tmp_path, check=True)
    repository = tmp_path / sdist.name.removesuffix(".tar.gz")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Add the sources"]):
        subprocess.run([*git, *words], cwd=repository, check=True)

    variables = {"TAILRACE_CUDA": "off"}
    if shutil.which("ccache"):
        # With relative paths as in the checkout, the objects that were compiled there serve here.
        variables |= {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path), "SKBUILD_BUILD_DIR": "build/tree"}
        variables |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CMAKE_ARGS": "-DTAILRACE_WERROR=ON"}
    log = environment.install("--verbose", f"git+{repository.as_uri()}", **variables)
    assert "Building Tailrace with the CPU alone, as TAILRACE_CUDA is off" in log.stdout + log.stderr
    assert_answers(environment, smollm2)


def assert_lmdeploy_is_whole(environment, wheel, *commands):
    """Without its dependencies it stops at the first of them, so running it shows only whose code is reached."""
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.startswith("lmdeploy/") and not name.endswith("/"):
                assert (environment.packages / name).read_bytes() == archive.read(name), name
    for command in (("python", "-c", "import lmdeploy"), *commands):
        said = environment.attempt(*command).stderr
        assert str(environment.packages / "lmdeploy" / "__init__.py") in said
        assert said.splitlines()[-1].startswith("ModuleNotFoundError") and "'lmdeploy" not in said.splitlines()[-1]


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_real_lmdeploy_is_left_as_it_was(environment, real_lmdeploy, ours_first):
    for wheel in (WHEEL, real_lmdeploy) if ours_first else (real_lmdeploy, WHEEL):
        environment.install("--no-deps", wheel)
    assert_lmdeploy_is_whole(environment, real_lmdeploy, ("lmdeploy", "--version"))
    assert "LMDeploy itself is installed" in environment.run("tailrace", "list").stderr

    # pip takes the `lmdeploy` command away with either package.
    environment.uninstall("tailrace")
    assert_lmdeploy_is_whole(environment, real_lmdeploy, ("python", "-m", "lmdeploy", "--version"))


def test_a_script_can_try_us_beside_a_real_lmdeploy(environment, real_lmdeploy, smollm2):
    environment.install("--no-deps", real_lmdeploy, WHEEL)
    script = environment.folder / "script.py"
    script.write_text(
        ASK + "import os; print(sys.argv[2:], flush=True); os.system(sys.prefix + '/bin/lmdeploy -v'); sys.exit(3)"
    )
    result = environment.attempt("tailrace", "run", script, smollm2, "--session_len", "--help")
    assert (result.returncode, "LMDeploy itself" in result.stderr) == (3, False), result.stderr
    assert re.search(r"Paris.*\['--session_len', '--help'\]\ntailrace \d", result.stdout, re.DOTALL)
    assert_lmdeploy_is_whole(environment, real_lmdeploy, ("lmdeploy", "--version"))


def test_the_readme_s_switch_from_lmdeploy(environment, real_lmdeploy, smollm2):
    environment.install("--no-deps", real_lmdeploy)
    environment.attempt("python", "-c", "import lmdeploy")  # Leaves a __pycache__ in its folder, as any use does.
    environment.uninstall("lmdeploy")
    environment.install(WHEEL)
    assert_answers(environment, smollm2)
