"""Refuses a framework or a compiler that cannot work, before anything is downloaded or compiled."""

from __future__ import annotations

from grace_dl.upstream import UpstreamError, toolchain
from grace_dl.upstream.recipes import FRAMEWORKS, Recipe
from grace_dl.versions import TESTED, numbers

#: The upstreams' own build files stop below these. BytePS's patch for current TensorFlow needs 2.9.
_OLDEST = {
    "horovod 0.28.1": {"torch": "1.5", "tensorflow": "1.15", "mxnet": "1.4"},
    "byteps 0.2.5.post15": {"torch": "1.0", "tensorflow": "2.9", "mxnet": "1.4"},
}
#: Horovod 0.18.2 compiles as C++11, which the headers of torch 1.5 refuse.
_NEWEST = {"horovod 0.18.2": {"torch": "1.4"}}
#: The headers of this torch and later refuse a compiler without the final C++20.
_TORCH_FOR_CXX20 = "2.14"


def check(recipe: Recipe) -> None:
    """A release that is merely untested passes, and so does one whose version cannot be read."""
    release = str(recipe.release)
    for package, version in recipe.frameworks.items():
        oldest, newest = _OLDEST.get(release, {}).get(package), _NEWEST.get(release, {}).get(package)
        leave_out = f"or set {recipe.prefix}_WITHOUT_{FRAMEWORKS[package]}=1 to build for the other frameworks only."
        if oldest and () < numbers(version) < numbers(oldest):
            raise UpstreamError(
                f"{release} needs {package} {oldest} or later, but {version} is installed. "
                f"Upgrade it ({TESTED[package][1]} is tested), {leave_out}"
            )
        if newest and numbers(version) > numbers(newest):
            raise UpstreamError(
                f"{release} needs {package} {newest} or earlier, but {version} is installed. "
                f"Run `grace-dl build {recipe.release.name}` for the newer release, {leave_out}"
            )
    torch = recipe.frameworks.get("torch", "")
    if numbers(torch) >= numbers(_TORCH_FOR_CXX20):
        compiler = toolchain.compilers()["CXX"]
        if toolchain.macro("__cplusplus", *compiler, "-std=c++20") < "202002L":
            raise UpstreamError(
                f"torch {torch} needs a C++20 compiler, but this one is {toolchain.banner(*compiler, '--version')}. "
                f"Set CXX to GCC 11 or later, or install a torch before {_TORCH_FOR_CXX20}."
            )
