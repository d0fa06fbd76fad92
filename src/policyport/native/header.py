"""The C header of a compiled step. Names from a policy reach it only as identifiers or escaped strings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count

from policyport.contract.errors import InputError
from policyport.contract.ports import Port, StepSpec
from policyport.native.signature import Status
from policyport.native.target import Target

C_TYPES = {"float32": "float", "float64": "double", "uint8": "uint8_t", "int64": "int64_t", "bool": "bool"}
STATUS_MEANINGS = {
    Status.OK: "the outputs were written",
    Status.BAD_INPUT: "an input is NaN or infinite, an index is outside its space, or the mask allows nothing",
    Status.NOT_FINITE: "the policy answered with NaN or infinity",
}

_TEMPLATE = """\
/* A control step, compiled by policyport for {triple} ({cpu}, {unit}).
 * It belongs to the {name}.o that was written with it, and needs no heap and no library. */
#ifndef {NAME}_H
#define {NAME}_H

#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {NAME}_NAME {title}
#define {NAME}_ONNX_SHA256 "{digest}"

/* The elements of each array, in row-major order. */
{sizes}

/* For code that serves any policy: X(type, parameter, port name, elements). */
#define {NAME}_INPUTS(X){inputs}
#define {NAME}_OUTPUTS(X){outputs}

enum {{
{statuses}
}};

/* Scratch memory that holds nothing between steps. Each thread needs its own. */
typedef union {{
    alignas(64) unsigned char bytes[{workspace_bytes}];{scores}
}} {name}_workspace;

/* Acts on one observation. It writes the outputs only if it returns {NAME}_OK.{memory} */
int {name}_step(
    {parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""
_MEMORY = "\n * A state of zeros starts an episode. Pass one array as in_state and out_next_state to keep it in place."


def require_identifier(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(
            f"The name {name!r} cannot start a C identifier. Use a letter, then letters, digits or underscores."
        )


def c_header(name: str, title: str, digest: str, spec: StepSpec, target: Target, workspace_bytes: int) -> str:
    prefix, ports = name.upper(), [*spec.inputs, *spec.outputs]
    words = dict(zip(ports, _identifiers([port.name for port in ports]), strict=True))
    parameters = {port: f"{'in' if port in spec.inputs else 'out'}_{word}" for port, word in words.items()}
    sizes = {port: f"{prefix}_{word.upper()}_SIZE" for port, word in words.items()}

    def listed(chosen: Sequence[Port]) -> str:
        rows = ((C_TYPES[port.dtype], parameters[port], _string(port.name), sizes[port]) for port in chosen)
        return "".join(f" \\\n    X({', '.join(row)})" for row in rows)

    declared = [f"{'const ' * (p in spec.inputs)}{C_TYPES[p.dtype]} {parameters[p]}[{sizes[p]}]" for p in ports]
    defined = [f"#define {sizes[port]} {port.size} /* shape {list(port.shape)} */" for port in ports]
    scores = ""
    if spec.scores:
        defined.append(f"#define {prefix}_SCORE_COUNT {spec.scores.size}")
        scores = f"\n    float scores[{prefix}_SCORE_COUNT]; /* the last step's, before its argmax or clip */"
    return _TEMPLATE.format(
        name=name,
        NAME=prefix,
        triple=target.triple,
        cpu=target.cpu,
        unit=target.unit.name,
        title=_string(title),
        digest=digest,
        sizes="\n".join(defined),
        inputs=listed(spec.inputs),
        outputs=listed(spec.outputs),
        statuses="\n".join(f"    {prefix}_{s.name} = {s.value}, /* {text} */" for s, text in STATUS_MEANINGS.items()),
        workspace_bytes=workspace_bytes,
        scores=scores,
        memory=_MEMORY if spec.input("state") else "",
        parameters=",\n    ".join([f"{name}_workspace *workspace", *declared]),
    )


def _identifiers(names: Sequence[str]) -> list[str]:
    """Lower-case words, one for each name and all different."""
    words: list[str] = []
    for name in names:
        word = "_".join(re.findall("[a-z0-9]+", name.lower())) or "port"
        choices = (word if n == 1 else f"{word}_{n}" for n in count(1))
        words.append(next(choice for choice in choices if choice not in words))
    return words


def _string(text: str) -> str:
    """A C string, with an octal escape for every byte that is not plainly harmless."""
    escaped = re.sub(rb"[^\w .,:+=-]", lambda found: b"\\%03o" % ord(found[0]), text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
