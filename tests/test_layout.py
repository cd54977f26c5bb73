import re
from pathlib import Path

import selfspec

# As in docs/architecture.md. A module imports only from its own package and from later groups.
GROUPS = """__init__ __main__ | cli | training benchmarking serving | model timing | loading decoding | drafting
| verifying | adapter | runtime | data text | errors quoting"""


def test_imports_point_one_way():
    level = {name: index for index, group in enumerate(GROUPS.split("|")) for name in group.split()}
    root = Path(selfspec.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for other in re.findall(r"(?:from|import) selfspec\.(\w+)", path.read_text()):
            assert other == own or level[other] > level[own], f"{path} imports {other}"
