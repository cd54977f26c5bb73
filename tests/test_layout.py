"""The rules of docs/architecture.md, on where things belong."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import selfspec
from selfspec.heads.kinds import HEADS
from selfspec.runtime.methods import METHODS

# A module imports only from its own folder and from later groups.
GROUPS = """__init__ __main__ | cli | training bench server export | serving | model | generation | sampled | drafters
| adapter | heads | distill backends | engine | loading | models | kernel | chat data | utils | errors"""
ROOT = Path(selfspec.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for path in ROOT.rglob("*.py")}
# torch's, and those that accelerate and torch.compile leave on a model.
FOREIGN = """_parameters _buffers _modules _version _forward_hooks _forward_pre_hooks _global_forward_hooks
_global_forward_pre_hooks _hf_hook _orig_mod _dynamo _dynamo_dynamic_indices _C _old_forward
_foreach_add_ _foreach_copy_ _foreach_lerp _foreach_lerp_ _foreach_mul_ _bias _proj _scale_inv _blocks _scales
_selfspec _local_scalar_dense _unsafe_view _to_copy _softmax"""


def package(path):
    return path.parts[0].removesuffix(".py")


def imports(source):
    return set(re.findall(r"(?:from|import) selfspec\.([\w.]+)", source))


def test_imports_point_down():
    level = {name: index for index, group in enumerate(GROUPS.split("|")) for name in group.split()}
    for path, source in SOURCES.items():
        for other in (module.split(".")[0] for module in imports(source)):
            assert other == package(path) or level[other] > level[package(path)], f"{path} imports {other}"


def test_no_import_goes_round_in_a_circle():
    graph = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): imports(s) for path, s in SOURCES.items()}
    graph = {module: others - {module} for module, others in graph.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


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


def test_nothing_outside_heads_knows_one_kind_from_another():
    kinds, classes = "|".join(HEADS), "|".join(kind.__name__ for kind in HEADS.values())
    asks = rf'selfspec\.heads(\.| import )({kinds})\b|\b({classes})\b|"({kinds})"|\.design\b'
    assert not [path for path, source in SOURCES.items() if package(path) != "heads" and re.search(asks, source)]


def test_only_the_table_of_methods_reaches_the_sampled_ones():
    users = {
        path
        for path, source in SOURCES.items()
        if package(path) != "sampled" and "selfspec.drafting.classic" in source
    }
    assert users == {Path("generation/methods.py")}


def test_nothing_tests_a_methods_name_or_a_backends_class():
    names = "|".join(map(re.escape, METHODS))
    for path, source in SOURCES.items():
        assert not re.search(r"isinstance\([^)]*Backend\b", source), path
        assert not re.search(rf'(?<!for )(name|speculation"?\]?) (==|!=|in|not in) \(?"({names})"', source), path


def test_our_own_classes_are_never_typed_as_any():
    assert not [path for path, s in SOURCES.items() if re.search(r"\b(backend|heads?|parts|tree|ours): Any\b", s)]
