"""The changes that a steering makes to one site's activations. Each holds its own float32 CPU tensors."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from steer_eval.errors import SteerEvalError, did_you_mean
from steer_eval.sae.encoder import Encoder, content_hash
from steer_eval.steering.sites import layer_of

ACTIONS = ("add", "clamp", "ablate")
Affine = tuple[Tensor | None, Tensor]


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise SteerEvalError(f"{name} must be one of {', '.join(choices)}, not {value!r}{hint}")
    return value


def finite(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= torch.finfo(torch.float32).max:
        raise SteerEvalError(f"{name} must be a finite number, not {value!r}")
    return number


@dataclass(frozen=True, eq=False)
class Edit:
    """Edits that share a site are all computed from its unedited activations x, and summed."""

    site: str

    def __post_init__(self) -> None:
        if not isinstance(self.site, str) or not self.site:
            raise SteerEvalError(f"a site is a hook name or a module path, not {self.site!r}")

    @property
    def width(self) -> int | None:
        """The last dimension of the activations that this was made for, if only one fits."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        raise NotImplementedError

    def scaled(self, strength: float) -> "Edit":
        raise NotImplementedError

    def affine(self, width: int) -> Affine | None:
        """(scale, shift) if the edit is x -> x * scale + shift, where no scale means 1."""
        return None

    def delta(self, x: Tensor) -> Tensor:
        """What to add to x: float32 [..., width]."""
        affine = self.affine(x.shape[-1])
        if affine is None:
            raise NotImplementedError
        scale, shift = affine
        return shift.to(x).expand_as(x) if scale is None else x * (scale.to(x) - 1) + shift.to(x)

    def check_width(self, width: int) -> None:
        if self.width not in (None, width):
            raise SteerEvalError(
                f"the steering {self.name} was made for a width of {self.width}, but this model has {width} "
                f"at {self.site}; use an SAE or steering made for this model"
            )

    def to(self, device: str | torch.device) -> Self:
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Encoder | Edit):
                moved._set(name, value.to(device))
        return moved

    def describe(self) -> dict[str, Any]:
        return {"kind": type(self).__name__.lower(), "site": self.site, "width": self.width}

    @property
    def fingerprint(self) -> str:
        values = (getattr(self, field.name) for field in fields(self) if field.name not in _LABELS)
        return content_hash(type(self).__name__, *(getattr(value, "fingerprint", value) for value in values))

    @property
    def _place(self) -> str:
        layer = layer_of(self.site)
        return self.site if layer is None else str(layer)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _own_tensor(self, name: str, *shape: int | None) -> None:
        """Replace a field by a checked copy, which keeps its gradient graph. None is any size."""
        what = f"the {name} at {self.site}"
        try:
            tensor = torch.as_tensor(getattr(self, name)).to("cpu", torch.float32, copy=True).contiguous()
        except (TypeError, ValueError, RuntimeError):
            raise SteerEvalError(f"{what} must be numbers") from None
        sizes = zip(shape, tensor.shape, strict=True)
        if tensor.ndim != len(shape) or any(not size or want not in (None, size) for want, size in sizes):
            wanted = ", ".join("width" if size is None else str(size) for size in shape)
            raise SteerEvalError(f"{what} must have the shape [{wanted}], not {list(tensor.shape)}")
        if not tensor.isfinite().all():
            raise SteerEvalError(f"{what} must be finite in float32")
        self._set(name, tensor)

    def _own_indices(self, indices: Any) -> None:
        listed = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if not listed or any(isinstance(i, bool) or not hasattr(i, "__index__") or i < 0 for i in listed):
            raise SteerEvalError(f"the indices at {self.site} must be one or more whole numbers from 0 up")
        self._set("indices", tuple(map(int, listed)))
        if len(set(map(int, listed))) < len(listed):
            raise SteerEvalError(f"an index is given twice at {self.site}")


_LABELS = ("sae", "neuronpedia_id")


@dataclass(frozen=True, eq=False)
class Vector(Edit):
    """x + vector."""

    vector: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self._own_tensor("vector", None)

    @property
    def width(self) -> int:
        return len(self.vector)

    @property
    def name(self) -> str:
        return f"{self._place}/vector@{self.vector.detach().norm():.4g}"

    def scaled(self, strength: float) -> "Vector":
        return replace(self, vector=self.vector * strength)

    def affine(self, width: int) -> Affine:
        return None, self.vector

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"norm": self.vector.detach().norm().item()}


@dataclass(frozen=True, eq=False)
class Features(Edit):
    """Encode, change some features, decode and restore the error, without the features that stay.

    add: x + Σ wᵢdᵢ. clamp: x + Σ (wᵢ − aᵢ(x))dᵢ. ablate: clamp with weights of zero.
    """

    indices: tuple[int, ...]
    weights: Tensor
    directions: Tensor
    action: str = "add"
    encoder: Encoder | None = None
    """From `Encoder.for_features`. Adding needs one only if the SAE normalizes each token."""
    sae: str | None = None
    neuronpedia_id: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("action", self.action, ACTIONS)
        self._own_indices(self.indices)
        self._own_tensor("weights", len(self.indices))
        self._own_tensor("directions", len(self.indices), None)
        if self.action == "ablate" and self.weights.any():
            raise SteerEvalError("action=ablate sets features to zero and takes no weight; use action=clamp")
        if self.encoder is not None:
            self._set("encoder", self.encoder.to("cpu"))
        elif self.action != "add":
            raise SteerEvalError(f"action={self.action} needs the SAE's encoder")

    @property
    def width(self) -> int:
        return self.directions.shape[1]

    @property
    def name(self) -> str:
        weights = ["" if self.action == "ablate" else f"@{weight:.6g}" for weight in self.weights.tolist()]
        terms = [f"{self._place}/{i}{weight}" for i, weight in zip(self.indices, weights, strict=True)]
        listed = "+".join(terms) if len(terms) <= 4 else f"{terms[0]}+{len(terms) - 1} more"
        return listed if self.action == "add" else f"{self.action} {listed}"

    def scaled(self, strength: float) -> "Features":
        if self.action == "ablate":
            raise SteerEvalError("action=ablate sets features to zero and takes no strength")
        return replace(self, weights=self.weights * strength)

    def affine(self, width: int) -> Affine | None:
        return (None, self.weights @ self.directions) if self.encoder is None else None

    def delta(self, x: Tensor) -> Tensor:
        if self.encoder is None:
            return super().delta(x)
        change = self.weights
        if self.action != "add":
            active = self.encoder.encode(x)
            change = change - (active if self.encoder.k is None else active[..., list(self.indices)])
        return (change @ self.directions * self.encoder.unit(x)).expand_as(x)

    def describe(self) -> dict[str, Any]:
        ids = [f"{self.neuronpedia_id}/{index}" for index in self.indices] if self.neuronpedia_id else None
        return super().describe() | {
            "action": self.action,
            "sae": self.sae,
            "layer": layer_of(self.site),
            "features": list(self.indices),
            # Through text, so that a weight of 0.1 is not reported as 0.10000000149.
            "weights": [float(str(weight)) for weight in self.weights.detach().cpu().numpy()],
            "neuronpedia_ids": ids,
        }


@dataclass(frozen=True, eq=False)
class Neurons(Edit):
    """xᵢ + strength · (valueᵢ − xᵢ). At strength 1 this is Kojima et al. (2024)'s fixing of neurons."""

    width: int | None = None
    indices: tuple[int, ...] = ()
    values: Tensor = torch.empty(0)  # noqa: RUF009
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._own_indices(self.indices)
        self._own_tensor("values", len(self.indices))
        self._set("strength", finite("strength", self.strength))
        if self.width is not None:
            self._set("width", int(self.width))
            self.check_width(self.width)

    @property
    def name(self) -> str:
        return f"{self._place}/{len(self.indices)} neurons@{self.strength:g}"

    def scaled(self, strength: float) -> "Neurons":
        return replace(self, strength=self.strength * strength)

    def check_width(self, width: int) -> None:
        super().check_width(width)
        if max(self.indices) >= width:
            raise SteerEvalError(f"neuron {max(self.indices)}: {self.site} has {width} (0..{width - 1})")

    def affine(self, width: int) -> Affine:
        scale, shift = self.values.new_ones(width), self.values.new_zeros(width)
        scale[list(self.indices)] = 1 - self.strength
        shift[list(self.indices)] = self.strength * self.values
        return scale, shift

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"neurons": len(self.indices), "strength": self.strength}


@dataclass(frozen=True, eq=False)
class Projection(Edit):
    """The clamp of lm-eval's `steered` model: set the length of x − bias along `direction` to `value`."""

    direction: Tensor
    value: float
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._own_tensor("direction", None)
        self._set("value", finite("the value to clamp to", self.value))
        if self.bias is not None:
            self._own_tensor("bias", self.width)
        if not self.direction.norm() > 0:
            raise SteerEvalError(f"the direction at {self.site} is zero, so there is nothing to clamp")

    @property
    def width(self) -> int:
        return len(self.direction)

    @property
    def name(self) -> str:
        return f"{self._place}/projection@{self.value:g}"

    def scaled(self, strength: float) -> "Projection":
        return replace(self, value=self.value * strength)

    def delta(self, x: Tensor) -> Tensor:
        unit = self.direction / self.direction.norm()
        length = (x if self.bias is None else x - self.bias) @ unit
        return (self.value - length)[..., None] * unit

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"value": self.value}


@dataclass(frozen=True, eq=False)
class Head(Edit):
    """lm-eval's `head_index`: an edit of one head, where the last dimension holds the heads side by side."""

    index: int
    edit: Edit

    def __post_init__(self) -> None:
        if isinstance(self.index, bool) or not isinstance(self.index, int) or self.index < 0:
            raise SteerEvalError(f"head_index must be a whole number from 0 up, not {self.index!r}")

    @property
    def width(self) -> None:
        return None

    @property
    def name(self) -> str:
        return f"{self.edit.name} on head {self.index}"

    def scaled(self, strength: float) -> "Head":
        return replace(self, edit=self.edit.scaled(strength))

    def check_width(self, width: int) -> None:
        size = self.edit.width or 0
        if width % size or width <= size or self.index >= width // size:
            raise SteerEvalError(
                f"head_index {self.index}: the {width} values at {self.site} hold no such head of {size}"
            )

    def affine(self, width: int) -> Affine | None:
        inner = self.edit.affine(self.edit.width or 0)
        return None if inner is None or inner[0] is not None else (None, self._padded(inner[1], width))

    def delta(self, x: Tensor) -> Tensor:
        head = x.unflatten(-1, (-1, self.edit.width))[..., self.index, :]
        return self._padded(self.edit.delta(head), x.shape[-1])

    def describe(self) -> dict[str, Any]:
        return self.edit.describe() | {"head_index": self.index}

    def _padded(self, head: Tensor, width: int) -> Tensor:
        before = self.index * head.shape[-1]
        return torch.nn.functional.pad(head, (before, width - before - head.shape[-1]))
