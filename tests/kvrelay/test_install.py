import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve

ROOT = Path(__file__).parents[2]


def run(*words):
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_wheel_built_from_the_images_files_serves_beside_a_users_own_modules(tmp_path):
    source, venv, home = tmp_path / "source", tmp_path / "venv", tmp_path / "home"
    source.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!") and (path := ROOT / line[1:]).is_dir():
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("*.so"))
        elif line.startswith("!"):
            shutil.copy(path, source)
    run(sys.executable, "-m", "build", "--no-isolation", source)  # an sdist, and from it a wheel
    (wheel,) = (source / "dist").glob("*.whl")

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", wheel)
    # This lends it our dependencies. Our own .pth files, and so the checkout, do not come along.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    (home / "engine").mkdir(parents=True)
    for name in ("api.py", "node.py", "engine/__init__.py"):
        (home / name).write_text("raise SystemExit('shadowed')")
    how = {"program": [venv / "bin/kvrelay"], "cwd": home, "decode_tensor_parallel_size": 2}
    with serve(tiny_model(), **how) as cluster:
        answer = cluster.client.completions.create(
            model=cluster.model, prompt=[5] * 40, max_tokens=2
        )
        assert answer.kvrelay["prompt_tokens"]["pushed"] == 39
        for file in (ROOT / "proxy/dashboard/page").iterdir():
            path = f"/dashboard/{file.name}".removesuffix("/index.html")
            assert cluster.http.get(path).content == file.read_bytes()
        node = cluster.node("decode-0")
        assert node["kernels"] != "torch"
        assert f"{packages}/engine/" in Path(f"/proc/{node['pid']}/maps").read_text()
