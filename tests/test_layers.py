import ast
from graphlib import TopologicalSorter

from tests.runs import ROOT

PACKAGE = ROOT / "torchtune_judges"


def imports_between_parts():
    """What each package or top-level module imports when it is itself imported."""
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        if path != PACKAGE / "__init__.py":
            part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
            nodes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
            names = {
                node.module.split(".")[1] for node in nodes if node.module.startswith("torchtune_judges.")
            }
            graph.setdefault(part, set()).update(names - {part})
    return graph


def test_imports_point_one_way():
    order = list(TopologicalSorter(imports_between_parts()).static_order())
    assert order.index("config") < order.index("training") < order.index("reporting") < order.index("run")


def test_training_does_not_depend_on_reporting():
    assert not [path for path in PACKAGE.glob("training/*.py") if "judges.reporting" in path.read_text()]
