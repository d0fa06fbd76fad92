"""The options that say how to read a SOURCE. Commands that take one accept them as `--name value`."""

import ast
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from policyport.contract.errors import InputError

# Every family and importer has options of its own, so the parser lets unknown ones through to `source_options`.
CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}

SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A checkpoint, a run's folder, a model file, a bundle or a family name.")
]

HELP = """\b
Options for reading SOURCE:
  --env ID             A gymnasium environment, for its spaces.
  --weights FILE       A saved state_dict, for a family.
  --activation NAME    For a checkpoint that does not record it.
  --normalizer FILE    The statistics to use, or 'none'.
  --config FILE        The run's configuration, if not beside it.
  --frame-stack N      Keep a stack of N frames in `state`.
  --frame-axis, --frame-padding, --frame-order
                       How the frames were stacked.
  --channels-last      Take an SB3 image as [height, width, channels].
  --name TEXT          What reports call the policy.
  --OPTION VALUE       A family's or importer's own option, such as
                       --atom-num 51 or --hidden-sizes 64,64."""

# These name files and things, so `--name 007` stays as typed.
_TEXT_OPTIONS = ("name", "env", "weights", "normalizer", "config")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def source_options(arguments: list[str]) -> dict[str, Any]:
    """`--atom-num 51`, `--atom_num=51` and `atom_num=51` mean the same. A flag with no value is true."""
    options: dict[str, Any] = {}
    for name, text in _pairs(arguments):
        name = name.replace("-", "_")
        if name in options:
            raise InputError(f"The option {name!r} is given twice. Keep one.")
        if text is None and name in _TEXT_OPTIONS:
            raise InputError(f"--{name} needs a value.")
        options[name] = True if text is None else text if name in _TEXT_OPTIONS else _value(text)
    return options


def split_source(first: str, rest: list[str]) -> tuple[str, dict[str, Any]]:
    """The parser takes the first word that it does not know for SOURCE, even where that is one of these options."""
    words, index = [first, *rest], 0
    while index < len(words) and (flag := _FLAG.fullmatch(words[index])):
        index += 1 if flag[2] is not None else 2
    if index >= len(words):
        raise InputError("SOURCE is missing. Put the checkpoint or family name before its options.")
    return words.pop(index), source_options(words)


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    waiting = list(arguments)
    while waiting:
        word = waiting.pop(0)
        flag = _FLAG.fullmatch(word) or ("=" in word and _FLAG.fullmatch(f"--{word}"))
        if not flag:
            raise InputError(f"Unexpected argument {word!r}. Give one SOURCE, and options as --name value.")
        takes_next = flag[2] is None and waiting and not _FLAG.fullmatch(waiting[0])
        yield flag[1], waiting.pop(0) if takes_next else flag[2]


def _value(text: str) -> Any:
    """Numbers, lists and mappings as Python or JSON writes them, with no need to quote words."""
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return _mapping(text) if text.lstrip().startswith("{") else text


def _mapping(text: str) -> Any:
    """A model file's names are often not Python's, as in `{input.1: [1, 48]}` and `{h:0: next_h:0}`."""
    import yaml

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
    return ast.literal_eval(node or "")
