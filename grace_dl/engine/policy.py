"""Which method each tensor takes. `skip`, warm-up, `layers` and `auto` all come down to this one choice."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from grace_dl import __version__
from grace_dl.engine.selector import Selector
from grace_dl.methods.casts import Dense, dense_codec
from grace_dl.methods.job import Spec
from grace_dl.methods.memories import Feedback, Residual
from grace_dl.methods.method import Method
from grace_dl.state.names import Shapes


class Policy(NamedTuple):
    """It is read anew for each step, as a script may change its settings. Equal policies share a plan."""

    main: Method
    #: The first that selects a tensor gives it its method.
    layers: tuple[tuple[Selector, Method], ...] = ()
    skip: Selector = Selector()
    warmup_steps: int = 0
    bucket_mb: float = 1.0
    seed: int = 0
    is_warming_up: bool = False
    #: Each rank needs only its own rows of a result, as under FSDP.
    scatters: bool = False

    @property
    def methods(self) -> list[Method]:
        return [self.main, *(method for _, method in self.layers)]

    @property
    def selectors(self) -> list[Selector]:
        return [self.skip, *(selector for selector, _ in self.layers)]

    def at_step(self, steps: int) -> Policy:
        return self._replace(is_warming_up=True) if steps < self.warmup_steps else self

    def method_for(self, spec: Spec) -> Method:
        method = next((method for selector, method in self.layers if selector.covers(spec)), self.main)
        codec, feedback = method.codec, method.feedback
        route = method.route if type(codec) is Dense else "allreduce"
        dense = Method(dense_codec(spec.dtype), Feedback(), route, dense_type=spec.dtype)
        if self.is_warming_up or self.skip.covers(spec):
            return dense
        if method.users_scheme or not codec or (type(codec) is not Dense and codec.compresses(spec)):
            return method
        # A residual would stay zero, but its gamma still scales the gradient.
        scales = isinstance(feedback, Residual) and feedback.gamma != 1
        return dense._replace(feedback=feedback, layer=method.layer) if scales else dense

    def describe(self) -> dict[str, Any]:
        """What all ranks must have in common."""
        return {
            "the grace_dl version": __version__,
            **self.main.describe(),
            **{"warmup_steps": self.warmup_steps, "bucket_mb": self.bucket_mb, "seed": self.seed},
            "skip": self.skip.describe(),
            "layers": [method.layer for _, method in self.layers],
            **{
                f"{setting} in layers[{method.layer!r}]": value
                for _, method in self.layers
                for setting, value in method.describe().items()
            },
        }

    def idle_rules(self, shapes: Shapes) -> Iterator[str]:
        """A warning for each rule that selects none of these tensors, and was probably meant to."""
        yield from self.skip.complaints(shapes, "skip={}")
        for selector, _ in self.layers:
            yield from selector.complaints(shapes, "layers[{}]")
