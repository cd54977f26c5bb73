"""The rules of docs/architecture.md that .importlinter cannot state."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import selfspec
from selfspec.heads.kinds import HEADS
from selfspec.runtime.methods import METHODS

ROOT = Path(selfspec.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for path in ROOT.rglob("*.py")}
# torch's, and those that accelerate and torch.compile leave on a model.
FOREIGN = """_parameters _buffers _modules _version _forward_hooks _forward_pre_hooks _global_forward_hooks
_global_forward_pre_hooks _hf_hook _orig_mod _dynamo _dynamo_dynamic_indices _C _old_forward
_foreach_add_ _foreach_copy_ _foreach_lerp _foreach_lerp_ _foreach_mul_ _bias _proj _scale_inv _blocks _scales
_inv_freq _attention_scaling _selfspec _local_scalar_dense _unsafe_view _to_copy _softmax"""


def package(path):
    return path.parts[0].removesuffix(".py")


def test_no_import_goes_round_in_a_circle():
    graph = grimp.build_graph("selfspec", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_the_architecture_page_names_every_folder():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
    assert not {path.parts[0] for path in SOURCES if len(path.parts) > 1 and f"`{path.parts[0]}/`" not in page}


def test_a_private_name_is_used_only_by_its_own_package_or_by_compat():
    owned = {}
    for path, source in SOURCES.items():
        names = re.findall(r"(?:def|class) (_\w+)|self\.(_\w+)|^(_\w+)", source, re.MULTILINE)
        owned.setdefault(package(path), set()).update(*names)
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)) if path.stem != "compat" else ():
            name = getattr(node, "attr", None) or getattr(node, "value", None)
            name = node.name if isinstance(node, ast.alias) else name
            if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name):
                assert name in owned[package(path)] or name in FOREIGN.split(), f"{path} uses {name}"


def test_nothing_outside_heads_names_a_kind():
    for path, source in SOURCES.items():
        constants = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
        assert package(path) == "heads" or not constants & HEADS.keys(), path


def test_nothing_tests_a_methods_name():
    names = "|".join(map(re.escape, METHODS))
    for path, source in SOURCES.items():
        assert not re.search(rf'(?<!for )(name|speculation"?\]?) (==|!=|in|not in) \(?"({names})"', source), path


def test_a_request_is_driven_alike_on_every_backend():
    for path, source in SOURCES.items():
        if package(path) in ("decoding", "runtime", "server"):
            assert not re.search(r"isinstance\([^)]*Backend\b", source), path


def test_our_own_classes_are_never_typed_as_any():
    assert not [path for path, s in SOURCES.items() if re.search(r"\b(backend|heads?|parts|tree|ours): Any\b", s)]
