"""Which heads a run trains."""

from selfspec.adapter.config import Exit
from selfspec.adapter.files import Adapter, check_exit_layer
from selfspec.errors import SelfSpecError
from selfspec.heads.eagle3 import Design, check_taps, usual_taps
from selfspec.models.parts import ModelParts
from selfspec.training.recipe import Recipe

DEFAULT_RANK = 96
FOREIGN_SETTINGS = {"exit": ["taps"], "eagle3": ["exit_layers", "rank", "prefix_only_share"]}


class HeadChoice:
    def __init__(self, recipe: Recipe, initial: Adapter | None, name: str | None, depth: int) -> None:
        """Checks all that it can before the model is loaded. `name` is what the user called `initial`."""
        self.recipe, self.name, self.depth = recipe, name, depth
        self.known = {exit.layer: exit for exit in initial.exits} if initial else {}
        inherited = initial.exits[0].kind if initial else None
        self.kind = recipe.head or inherited or "exit"
        if inherited not in (None, self.kind):
            raise SelfSpecError(f"{name} holds an {inherited} head, not an {self.kind} head. Drop --init or --head.")
        for setting in FOREIGN_SETTINGS.get(self.kind, ()):
            if getattr(recipe, setting) != Recipe.model_fields[setting].default:
                raise SelfSpecError(f"An {self.kind} head has no {setting}. Leave that out, or change --head.")
        if self.kind == "eagle3":
            self._check_taps()
        else:
            self._check_layers(recipe.exit_layers or list(self.known) or [1])

    def exits(self, parts: ModelParts) -> list[Exit]:
        if self.kind == "eagle3":
            new = Exit(kind="eagle3", layer=0, rank=0, design=Design.usual(parts, self.recipe.taps))
            return [self.known.get(0, new)]
        # An accelerator can afford to try several, and may favour a deeper one.
        usual = {min(layer, max(1, self.depth // 4)) for layer in ((2,) if parts.device.type == "cpu" else (1, 2, 4))}
        layers = self.recipe.exit_layers or list(self.known) or sorted(usual)
        return [self.known.get(layer) or Exit(layer=layer, rank=self.recipe.rank or DEFAULT_RANK) for layer in layers]

    def _check_taps(self) -> None:
        taps = self.recipe.taps
        check_taps(usual_taps(self.depth) if taps is None else taps, self.depth)
        if self.known and taps not in (None, known := self.known[0].taps[1:]):
            raise SelfSpecError(f"{self.name} has the taps {known}, not {taps}. Leave taps out.")

    def _check_layers(self, layers: list[int]) -> None:
        known, rank = self.known, self.recipe.rank
        if len(set(layers)) < len(layers):
            raise SelfSpecError(f"The exit layers {layers} name a layer twice.")
        for layer in layers:
            check_exit_layer(layer, self.depth)
            if known and layer not in known:
                raise SelfSpecError(f"{self.name} has no head at exit {layer}. It has {sorted(known)}.")
            if known and rank not in (None, known[layer].rank):
                raise SelfSpecError(f"{self.name} has rank {known[layer].rank}, not {rank}. Leave rank out.")
