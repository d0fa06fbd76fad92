"""Names the ports, and removes whatever would differ between two exports of one policy."""

from collections.abc import Iterator
from itertools import count

import onnx_ir as ir

from policyport.contract.ports import StepSpec

BATCH = "batch"


def name_ports(graph: ir.Graph, spec: StepSpec) -> None:
    """Give inputs and outputs the ports' names and shapes. A last, extra output becomes the inner `scores`."""
    ports = list(zip(graph.inputs, spec.inputs, strict=True))
    taken = set(graph.inputs) | set(graph.initializers.values())
    for index, port in enumerate([*spec.outputs, *filter(None, [spec.scores])]):
        if graph.outputs[index] in taken:
            graph.outputs[index] = _copy(graph, graph.outputs[index])
        taken.add(graph.outputs[index])
        ports.append((graph.outputs[index], port))
    if spec.scores is not None:
        graph.outputs.pop()
    for value, port in ports:
        value.name, value.shape = port.name, ir.Shape([BATCH, *port.shape])
        value.type = ir.TensorType(ir.DataType.from_numpy(port.zeros(0).dtype))
    _number_the_rest(graph, {value for value, _ in ports})


def _copy(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """A value has one name, so a second port on it needs a node of its own."""
    node = ir.node("Identity", [value])
    graph.append(node)
    return node.outputs[0]


def _number_the_rest(graph: ir.Graph, ports: set[ir.Value]) -> None:
    """torch numbers its values by counters that depend on what the process did before. Weights keep their paths."""
    reserved = {value.name for value in ports}
    numbers = count()

    def fresh(stem: str) -> str:
        return next(name for number in numbers if (name := f"{stem}_{number}") not in reserved)

    names: dict[ir.Value, str] = {}
    for index, node in enumerate(graph.all_nodes()):
        node.name = f"{node.op_type}_{index}"
        for value in (*node.inputs, *node.outputs):
            if value is None or not value.name or value in ports or value in names:
                continue
            if not value.is_initializer():
                names[value] = fresh("value")
            elif "." in value.name and value.name not in reserved:
                names[value] = value.name
                reserved.add(value.name)
            else:
                names[value] = fresh("constant")
    ir.convenience.rename_values(list(names), list(names.values()))


def strip_exporter_notes(model: ir.Model) -> None:
    """Stack traces hold local paths, and inner shapes hold symbols that differ from run to run."""
    model.doc_string = None
    for part in _parts(model):
        part.doc_string = None
        part.metadata_props.clear()
        if isinstance(part, ir.Value) and part.producer() and not part.is_graph_output() and part.name != "scores":
            part.shape = part.type = None


def _parts(model: ir.Model) -> Iterator[ir.Graph | ir.Node | ir.Value]:
    for graph in model.graphs():
        yield graph
        yield from (*graph.inputs, *graph.initializers.values())
        for node in graph:
            yield node
            yield from node.outputs
