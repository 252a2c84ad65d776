"""The best loop over lm-eval's own `steered` model: weights loaded once, tasks loaded once."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval import evaluator
from lm_eval.models.hf_steered import SteeredModel

from benchmarks.timing import timed
from steer_eval.harness.catalogue import manager_for
from steer_eval.steering.sites import blocks, layer_of
from steer_eval.steering.steering import Steering


def load_task(task: str, split: str = "validation", **gen_kwargs: Any) -> dict[str, Any]:
    loaded = manager_for([task], {"split": split}).load([task])
    if gen_kwargs:
        loaded["tasks"][task].set_config("generation_kwargs", gen_kwargs, update=True)
    return loaded


class Baseline:
    def __init__(self, model: str, dtype: str, device: str = "cpu") -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.save({}, path := Path(folder) / "none.pt")
            self.lm = SteeredModel(model, str(path), device, dtype=dtype)
        self.lm.model(torch.zeros((8, 8), dtype=torch.long, device=self.lm.device))
        names = {module: name for name, module in self.lm.model.base_model.named_modules()}
        self._hookpoints = [names[block] for block in blocks(self.lm.model)]

    def evaluate(
        self, steering: Steering | None, loaded: dict[str, Any], seed: int = 1234, **subset: Any
    ) -> Any:
        """One run under a steering that adds vectors to blocks' outputs. `subset` is `limit` or `samples`."""
        self.lm.hook_to_steer = {
            self._hookpoints[layer_of(edit.site)]: partial(
                self.lm.add,
                vector=edit.affine(edit.width)[1].to(self.lm.device, self.lm.model.dtype),
                head_index=None,
            )
            for edit in (steering.edits if steering else ())
        }
        torch.manual_seed(seed)
        with contextlib.redirect_stderr(io.StringIO()):
            return evaluator.evaluate(self.lm, loaded, bootstrap_iters=0, **subset)

    def choose_batch_size(self, run: Callable[[], Any], sizes: Sequence[int]) -> int:
        """Time `run` at each size, and keep the quickest."""
        seconds = {}
        for size in sizes:
            self.lm.batch_size_per_gpu = size
            seconds[size] = timed(run)[0]
        self.lm.batch_size_per_gpu = min(seconds, key=seconds.__getitem__)
        return self.lm.batch_size_per_gpu
