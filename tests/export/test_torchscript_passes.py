import io

import pytest
import torch
from torch import Tensor

from policyport.export.torchscript import to_torchscript
from policyport.export.torchscript_passes import resolve_containers
from tests.parity.policies import POLICIES

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def kinds(graph):
    return [node.kind() for node in graph.nodes()]


def stored_but_never_read(x: Tensor):
    made = {"kept": x.tanh()}
    made.update({"dropped": x.exp()})
    parts = [made["kept"][:, i : i + 1] for i in range(3)]
    parts += [x]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0],)


def branches_on_data(x: Tensor):
    parts = [x, x + 1]
    if bool(x.sum() > 0):
        x = torch.cat(parts, 1)
    return (x,)


def appends_on_data(x: Tensor):
    parts = [x]
    if bool(x.sum() > 0):
        parts.append(-x)
    return (torch.cat(parts, 1),)


def loops_over_the_batch(x: Tensor):
    return (torch.stack([x[row] * row for row in range(x.size(0))]),)


def changes_a_stored_tensor(x: Tensor):
    made = {"y": x * 2}
    made["y"].add_(1)
    return (made["y"],)


def stops_early(x: Tensor):
    for step in range(5):
        x = x * 2
        if step == 2:
            break
    return (x,)


@pytest.mark.parametrize(
    "function",
    [
        stored_but_never_read,
        branches_on_data,
        appends_on_data,
        loops_over_the_batch,
        changes_a_stored_tensor,
        stops_early,
    ],
)
def test_the_function_answers_as_python_does(function):
    graph = torch.jit.script(function).graph.copy()
    resolve_containers(graph)
    graph.lint()
    rewritten = torch._C._create_function_from_graph("rewritten", graph)
    for x in (torch.rand(2, 3), -torch.rand(4, 3)):
        torch.testing.assert_close(rewritten(x), function(x), rtol=0, atol=0)


def test_a_value_that_is_never_read_is_not_computed():
    graph = torch.jit.script(stored_but_never_read).graph.copy()
    assert "aten::exp" in kinds(graph)
    resolve_containers(graph)
    assert not {"aten::exp", "prim::DictConstruct", "prim::Loop", "prim::If"} & set(kinds(graph))


@pytest.mark.parametrize("name", POLICIES)
def test_a_saved_step_holds_only_what_the_action_needs(name):
    policy = POLICIES[name]().deployed()
    graph = torch.jit.load(io.BytesIO(to_torchscript(policy.step, policy.spec()))).graph
    # The constant log standard deviation is the only use of expand.
    assert not {"aten::expand", "prim::DictConstruct", "prim::Loop", "prim::If"} & set(kinds(graph))
