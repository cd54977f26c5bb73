import ast
import re
from pathlib import Path

import selfspec
from selfspec.methods import METHODS

# As in docs/architecture.md. A module imports only from its own package and from later groups.
GROUPS = """__init__ __main__ | cli | training benchmarking server exports | serving | model timing | hf
| runtime loading | methods measuring | drafters | acceptors | planning | backends | memory | engine | adapter | heads
| models | kernel | data chat | system compat | errors quoting"""
ROOT = Path(selfspec.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("*.py")}
# torch's, and those that accelerate and torch.compile leave on a model.
FOREIGN = """_parameters _buffers _modules _version _forward_hooks _forward_pre_hooks _global_forward_hooks
_global_forward_pre_hooks _hf_hook _orig_mod _dynamo _dynamo_dynamic_indices _C _cuda_endAllocateToPool _old_forward
_foreach_add_ _foreach_copy_ _foreach_lerp _foreach_lerp_ _foreach_mul_ _proj _selfspec"""


def package(path):
    return path.parts[0].removesuffix(".py")


def test_imports_point_one_way():
    level = {name: index for index, group in enumerate(GROUPS.split("|")) for name in group.split()}
    for path, source in SOURCES.items():
        for other in re.findall(r"(?:from|import) selfspec\.(\w+)", source):
            assert other == package(path) or level[other] > level[package(path)], f"{path} imports {other}"


def test_a_private_name_is_used_only_by_its_own_package_or_by_compat():
    owned = {}
    for path, source in SOURCES.items():
        names = re.findall(r"(?:def|class) (_\w+)|self\.(_\w+)|^(_\w+)", source, re.MULTILINE)
        owned.setdefault(package(path), set()).update(*names)
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)) if package(path) != "compat" else ():
            name = getattr(node, "attr", None) or getattr(node, "value", None)
            name = node.name if isinstance(node, ast.alias) else name
            if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name):
                assert name in owned[package(path)] or name in FOREIGN.split(), f"{path} uses {name}"


def test_nothing_tests_a_methods_name_or_a_backends_class():
    names = "|".join(map(re.escape, METHODS))
    for path, source in SOURCES.items():
        assert not re.search(r"isinstance\([^)]*(Backend|Cache)\b(?<!DynamicCache)", source), path
        assert not re.search(rf'(?<!for )(name|speculation"?\]?) (==|!=|in|not in) \(?"({names})"', source), path
