"""Usage: repair_wheel.py WHEEL FOLDER

Writes to FOLDER a wheel that carries the libraries that WHEEL needs, and their licences. MPI stays
out, because it has to be the launcher's own.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LICENCE_TEXTS = Path("/usr/share/common-licenses")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_module(*arguments: str | Path) -> None:
    # auditwheel looks for patchelf on the PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, "-m", *arguments], check=True, env=os.environ | {"PATH": path})


def unpack(wheel: Path, folder: Path) -> Path:
    run_module("wheel", "unpack", "--dest", folder, wheel)
    (root,) = folder.iterdir()
    return root


def package_of(library: Path) -> str:
    """The Debian package of the system's library that auditwheel copied and renamed."""
    name = re.sub(r"-[0-9a-f]{8}(?=\.so)", "", library.name)
    search = subprocess.run(["dpkg-query", "--search", f"*/{name}"], capture_output=True, text=True)
    packages = {line.split(":")[0] for line in search.stdout.splitlines()}
    if len(packages) != 1:
        sys.exit(f"repair_wheel: no one package holds {name}, so its licence is not known.")
    return packages.pop()


def add_licences(root: Path) -> None:
    (metadata,) = root.glob("*.dist-info")
    folder = metadata / "licenses" / "bundled"
    folder.mkdir(parents=True)
    index = ["The libraries in shardwise.libs, and the source packages that they were built from:"]
    for library in sorted((root / "shardwise.libs").iterdir()):
        package = package_of(library)
        notice = Path("/usr/share/doc", package, "copyright")
        shutil.copy(notice, folder / f"{package}.copyright")
        # A notice only names the licences whose text the system keeps in one place.
        for name in set(re.findall(r"common-licenses/([\w.+-]*\w)", notice.read_text())):
            if (LICENCE_TEXTS / name).exists():
                shutil.copy(LICENCE_TEXTS / name, folder)
        source = output_of("dpkg-query", "-Wf", "${source:Package} ${source:Version}\n", package)
        index.append(f"{library.name}: {source.splitlines()[0]}; see {package}.copyright")
    (folder / "README").write_text("\n".join(index) + "\n")


def main(wheel: Path, destination: Path) -> None:
    if not shutil.which("dpkg-query"):
        sys.exit("repair_wheel: licences are found through dpkg. Build on Debian or Ubuntu.")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run_module("auditwheel", "repair", "--exclude", "libmpi*", "--wheel-dir", work, wheel)
        (repaired,) = work.glob("*.whl")
        root = unpack(repaired, work / "unpacked")
        add_licences(root)
        destination.mkdir(parents=True, exist_ok=True)
        run_module("wheel", "pack", "--dest-dir", destination, root)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
