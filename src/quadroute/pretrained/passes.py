"""The long passes of `shrink`. They keep every finished layer in the workspace, and resume from there."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quadroute.pretrained.budget import Budget
from quadroute.pretrained.calibration.batches import Batches
from quadroute.pretrained.calibration.mix import overlap_positions
from quadroute.pretrained.gate import Gate
from quadroute.pretrained.mixture import Mixture
from quadroute.pretrained.model.checkpoint import layer_of
from quadroute.pretrained.model.stream import Layer, Stream
from quadroute.pretrained.overlap import candidates_needed, measure_overlap, squared_norms
from quadroute.pretrained.refit import refit_layer
from quadroute.pretrained.reweighting import Routes, fit_rows, fit_scales
from quadroute.pretrained.selection import busiest, choose_experts
from quadroute.pretrained.workspace import Tensors, Workspace
from quadroute.runtime import processes
from quadroute.runtime.errors import InputError
from quadroute.runtime.progress import track

STAGES = ("selection", "weights", "router", "refit")


@dataclass(frozen=True)
class Passes:
    stream: Stream
    budget: Budget
    batches: Batches  # this process's share of the calibration text
    workspace: Workspace

    @property
    def shrinks(self) -> bool:
        return self.budget != Budget(self.stream.checkpoint.num_experts, self.stream.checkpoint.top_k)

    def plan(self, index: int) -> Tensors:
        return self.workspace.get(f"plan-{index}")

    def edited(self, index: int, stages: tuple[str, ...]) -> Layer:
        """The layer with those stages applied."""
        layer = self.stream.layer(index)
        if layer.mixture is None or not self.shrinks:
            return layer
        plan = self.plan(index)
        mixture = layer.mixture.keep(plan["kept"], self.budget.top_k)
        if "router" in stages:
            gate = replace(mixture.gate, weight=plan["router.weight"], bias=plan.get("router.bias"))
            mixture = replace(mixture, gate=gate).scaled(plan["router.scales"])
        elif "weights" in stages:
            mixture = mixture.scaled(plan["weights.scales"])
        if "refit" in stages:
            mixture = replace(mixture, down=self.workspace.get(f"down-{index}")["down"])
        return layer.with_mixture(mixture)

    def survey(self) -> None:
        """Run the original, keep its hidden states, and plan each layer from its overlap."""

        def step(index: int, hidden: Tensor) -> Tensor:
            layer = self.stream.layer(index)
            if layer.mixture is None:
                return layer(hidden, self.batches)
            rest, inputs = layer.split(hidden, self.batches)
            load = processes.summed(layer.mixture.gate.load(inputs[self.batches.real]))
            positions = overlap_positions(self.batches, self.batches.fitted_on(index, len(self.stream)))
            sample = rest[positions], inputs[positions]
            output = layer.finish(rest, inputs)
            if not processes.summed(squared_norms(output).sum()).isfinite():
                raise InputError(f"layer {index} of {self.stream.checkpoint.name} gives NaN or infinity")
            plan = self._plan_layer(layer, layer.mixture, *sample)
            if index == self.stream.checkpoint.moe_layers[-1]:
                plan |= self._plan_extra_layers(layer.mixture.gate, sample[1])
            self.workspace.put(f"plan-{index}", plan | {"load": load})
            return output

        self._sweep("original", "Choosing experts", step, keep_all=True)

    def _plan_layer(self, layer: Layer, mixture: Mixture, rest: Tensor, inputs: Tensor) -> Tensors:
        gate, budget = mixture.gate, self.budget
        if not self.shrinks:
            return {"kept": torch.arange(budget.experts)}
        overlap = measure_overlap(layer, rest, inputs, candidates_needed(gate, budget.experts, budget.top_k))
        kept = choose_experts(overlap, replace(gate, top_k=budget.top_k), budget.experts)
        selected = Routes.plain(overlap, gate.keep(kept, budget.top_k), kept)
        weighted = fit_scales(selected)
        rerouted = fit_rows(weighted, gate, inputs)
        plan = {
            "kept": kept,
            "errors": torch.tensor([routes.error() for routes in (selected, weighted, rerouted)]),
            "weights.scales": weighted.scales,
            "router.scales": rerouted.scales,
            "router.weight": rerouted.gate.weight,
        }
        return plan if rerouted.gate.bias is None else plan | {"router.bias": rerouted.gate.bias}

    def _plan_extra_layers(self, last: Gate, inputs: Tensor) -> Tensors:
        """Prediction layers past the last must match the new config too, though transformers cannot run them.

        Each keeps the experts that its own router uses most on the last layer's inputs.
        """
        checkpoint, family, plan = self.stream.checkpoint, self.stream.family, {}
        for index in {layer_of(name) or 0 for name in checkpoint.entries} - set(range(len(self.stream))):
            weight, bias = (
                f"model.layers.{index}.{family.block}.{family.router}.{n}" for n in ("weight", family.bias)
            )
            stored = checkpoint.read([weight, bias])
            if weight not in stored:
                continue
            gate = replace(last, weight=stored[weight].to(last.weight))
            if last.bias is not None:
                gate = replace(gate, bias=stored.get(bias, 0 * last.bias).to(last.bias))
            plan[f"extra-{index}"] = busiest(
                processes.summed(gate.load(inputs)), gate.groups, self.budget.experts
            )
        return plan

    def refit(self, stages: tuple[str, ...]) -> None:
        """Run the model as `stages` leave it, steering each layer back to the original's hidden states."""

        def step(index: int, hidden: Tensor) -> Tensor:
            layer = self.edited(index, stages)
            if layer.mixture is None:
                return layer(hidden, self.batches)
            target = self.workspace.get(f"original-{index}-{{rank}}")["hidden"]
            fitted = self.batches.fitted_on(index, len(self.stream))
            down, output = refit_layer(layer, *layer.split(hidden, self.batches), target, fitted)
            self.workspace.put(f"down-{index}", {"down": down})
            return output

        self._sweep("refitted", "Refitting", step, keep_all=False)

    def _sweep(self, name: str, title: str, step: Callable[[int, Tensor], Tensor], *, keep_all: bool) -> None:
        names = [f"{name}-{index}-{{rank}}" for index in range(len(self.stream))]
        done = next(
            (index + 1 for index in reversed(range(len(names))) if self.workspace.has(names[index])), 0
        )
        hidden = (
            self.workspace.get(names[done - 1])["hidden"] if done else self.stream.embed(self.batches.ids)
        )
        for index in track(range(done, len(names)), title):
            hidden = step(index, hidden)
            self.workspace.put(names[index], {"hidden": hidden})
            if index and not keep_all:
                self.workspace.drop(names[index - 1])

    def loads(self, stages: tuple[str, ...]) -> Tensors:
        """Tokens for each expert of the changed model, by layer."""
        hidden, loads = self.stream.embed(self.batches.ids), {}
        for index in track(range(len(self.stream)), "Counting loads"):
            layer = self.edited(index, stages)
            if layer.mixture is None:
                hidden = layer(hidden, self.batches)
                continue
            rest, inputs = layer.split(hidden, self.batches)
            loads[str(index)] = processes.summed(layer.mixture.gate.load(inputs[self.batches.from_text]))
            hidden = layer.finish(rest, inputs)
        return loads
