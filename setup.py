"""Ships the top-level patches/ folder inside the package. The metadata is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithPatches(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "grace_dl", "upstream", "patches")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(Path(__file__).parent / "patches", target)


setup(
    packages=find_packages(include=["grace_dl", "grace_dl.*"]),
    package_data={"grace_dl": ["py.typed", "*/*.pyi", "*/*/*.pyi"]},
    cmdclass={"build_py": BuildWithPatches},
)
