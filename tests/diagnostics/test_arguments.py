"""What `audit` and `explain` share: `dynamic`, `fullgraph` and lazy modules."""

import pytest
import torch
from torch import nn
from torch._dynamo.exc import Unsupported

from mutsafe_backend import OptionError, audit, explain
from mutsafe_backend.diagnostics.record import recording

from ..support import mixed, ramp


@pytest.mark.parametrize("tool", [audit, explain])
@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamic(tool, dynamic, options):
    with recording() as compilations:
        assert tool(lambda x: x.sin(), dynamic=dynamic, **options)(ramp(5))
    (compilation,) = compilations
    assert compilation.launcher.kernel_sources and bool(compilation.plan.program.symbols) == bool(dynamic)


def test_fullgraph(options, kernels_run):
    def broken(x):
        torch._dynamo.graph_break()
        return x.sin()

    assert audit(broken, **options)(ramp(3)).ok
    assert "compiled raises Unsupported" in str(audit(broken, fullgraph=True, **options)(ramp(3)))
    with pytest.raises(Unsupported, match="graph_break"):
        explain(broken, fullgraph=True, **options)(ramp(3))


@pytest.mark.parametrize("tool", [audit, explain])
@pytest.mark.parametrize("wrong", [{"dynamic": "yes"}, {"fullgraph": None}])
def test_a_wrong_value_is_named(tool, wrong):
    with pytest.raises(OptionError, match=f"`{next(iter(wrong))}` takes True"):
        tool(abs, **wrong)


class Lazy(nn.Module):
    """Dropout draws between the weights of two layers, and one layer is never called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(6), nn.Dropout(), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        self.spare = nn.LazyLinear(3)

    def forward(self, x):
        return self.layers(x.mul_(2))


def test_lazy_modules_are_compared_and_explained_and_stay_lazy(options, kernels_run):
    model, x, state = Lazy(), mixed(8, 4), torch.get_rng_state()
    verdict = audit(model, **options)(x)
    assert verdict.ok and "6 gradients" in str(verdict), verdict
    written = [each["target"] for each in explain(model, **options)(x).to_dict()["halves"][0]["in_place"]]
    assert "self.layers.2.running_mean" in written
    assert type(model.layers[0]) is nn.LazyLinear and model.layers[2].has_uninitialized_params()
    assert torch.equal(x, mixed(8, 4)) and torch.equal(torch.get_rng_state(), state)
    assert model(mixed(8, 5)).shape == (8, 2) and model.layers[0].in_features == 5
    assert not model.layers[0]._forward_pre_hooks


def test_a_fault_is_found_in_a_lazy_module(options, miscompile):
    miscompile("tanh")
    assert "DIFFERS" in str(audit(nn.Sequential(nn.LazyLinear(3), nn.Tanh()), **options)(mixed(8, 4)))


@pytest.mark.parametrize("tool", [audit, explain])
@pytest.mark.parametrize(("keyword", "hint"), [("options", "a keyword of its own"), ("mode", "`autotune`")])
def test_a_keyword_of_torch_compile_gets_a_hint(tool, keyword, hint):
    with pytest.raises(OptionError, match=hint):
        tool(torch.sin, **{keyword: None})
