import ast

from support.launch import ROOT

FRONT_ENDS = {"torch", "dist", "tensorflow", "mxnet"}
BELOW_FRONT_ENDS = {"kernels", "transports", "methods", "framework", "state", "engine", "updates", "compat", "auto"}
ALLOWED = {
    "upstream": {"versions"},
    "kernels": set(),
    "transports": {"kernels"},
    "methods": {"kernels"},
    "state": {"kernels", "transports", "methods", "framework"},
    "engine": {"kernels", "transports", "methods", "framework", "state"},
    "updates": {"kernels", "transports", "methods", "framework", "state", "engine"},
    "auto": BELOW_FRONT_ENDS,
    "compat": BELOW_FRONT_ENDS,
    "integrations": {*BELOW_FRONT_ENDS, "torch", "dist"},
    **dict.fromkeys(FRONT_ENDS, {*BELOW_FRONT_ENDS, "versions"}),
}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = (
            [alias.name for alias in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", None)]
        )
        yield from (name.split(".")[1] for name in names if name and name.startswith("grace_dl."))


def test_imports_point_one_way():
    for layer, below in ALLOWED.items():
        allowed = {layer, "errors", "table", *below, *(["torch"] if layer == "dist" else [])}
        paths = list((ROOT / "grace_dl" / layer).rglob("*.py"))
        assert paths
        assert {(path.name, each) for path in paths for each in imported_folders(path) if each not in allowed} == set()
