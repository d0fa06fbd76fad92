"""The opsets and runtimes that an ONNX file can be written for. docs/targets.md gives each limit's source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from policyport.contract.errors import InputError

# The lowest that torch's exporter writes reliably, and one that ONNX Runtime 1.16.3 loads.
DEFAULT_OPSET = 18
OPSETS = range(15, 24)


@dataclass(frozen=True)
class Target:
    """What a runtime cannot take, among the standard operators of the opsets that it loads."""

    opsets: range = OPSETS
    default_opset: int = DEFAULT_OPSET
    lacks: frozenset[str] = frozenset()
    # By type of data, the operators that cannot work on it.
    lacks_for: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # By operator, the attributes that must be absent or have one of these values.
    attributes: Mapping[str, Mapping[str, tuple[object, ...]]] = field(default_factory=dict)
    # By operator, the numbers of axes that its data may have.
    ranks: Mapping[str, range] = field(default_factory=dict)
    max_rank: int | None = None
    has_float64: bool = True
    # If not, uint8 data may only be cast.
    has_uint8: bool = True


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SEQUENCES = _names(
    "ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty "
    "SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence"
)
_RARELY_BUILT = _names(
    "BitShift ConvInteger Det DynamicQuantizeLinear MatMulInteger MaxRoiPool MaxUnpool NegativeLogLikelihoodLoss "
    "QLinearConv QLinearMatMul SoftmaxCrossEntropyLoss StringNormalizer TfIdfVectorizer Unique"
)

# Only the kernels that later releases added: the export's own check meets the gaps that all releases share.
_ONNXRUNTIME_1_11 = Target(
    opsets=range(15, 17),
    default_opset=15,
    lacks_for={
        "float64": _names(
            "Ceil Cos Elu Floor HardSigmoid HardSwish IsNaN LeakyRelu MeanVarianceNormalization PRelu ReduceL1 "
            "ReduceL2 ReduceLogSum ReduceProd Selu Softplus Softsign Split ThresholdedRelu Unique"
        ),
        "int64": _names(
            "ArgMax ArgMin PRelu ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare Relu"
        ),
        "int32": _names("Clip PRelu Trilu"),
        "uint8": _names(
            "Add ArgMin DepthToSpace Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul SpaceToDepth "
            "Sub TopK"
        ),
        "bool": _names("Split SplitToSequence Trilu"),
    },
)

_UNITY_FLOAT_ONLY = _names(
    "Einsum Gemm MatMul MaxPool PRelu ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Relu Resize Shrink"
)
_UNITY = Target(
    opsets=range(15, 16),
    default_opset=15,
    lacks=_SEQUENCES
    | _RARELY_BUILT
    | _names(
        "DequantizeLinear EyeLike GRU GlobalLpPool If Loop LpNormalization LpPool MeanVarianceNormalization "
        "QuantizeLinear RNN ReverseSequence Scan"
    ),
    lacks_for=dict.fromkeys(("int64", "int32", "uint8"), _UNITY_FLOAT_ONLY),
    attributes={
        "AveragePool": {"ceil_mode": (0,), "count_include_pad": (0,)},
        "BatchNormalization": {"training_mode": (0,)},
        "ConvTranspose": {"output_shape": ()},
        "MaxPool": {"ceil_mode": (0,), "dilations": (1,), "storage_order": (0,)},
        "Resize": {"cubic_coeff_a": (-0.75,), "exclude_outside": (0,), "extrapolation_value": (0,)},
    },
    max_rank=8,
    has_float64=False,
)

_TENSORRT_FLOAT_ONLY = _names("Clip CumSum Einsum Gemm MatMul NonZero PRelu Resize")
_TENSORRT = Target(
    lacks=_SEQUENCES
    | _RARELY_BUILT
    | _names(
        "AffineGrid Bernoulli BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress DFT "
        "ImageDecoder MelWeightMatrix Multinomial RegexFullMatch StringConcat StringSplit"
    ),
    lacks_for={
        **dict.fromkeys(("int64", "int32"), _TENSORRT_FLOAT_ONLY),
        "bool": _names("Equal NonZero Pad ScatterElements ScatterND"),
    },
    attributes={
        **{pool: {"dilations": (1,)} for pool in ("AveragePool", "LpPool", "MaxPool")},
        "LSTM": {"input_forget": (0,), "layout": (0,)},
        "Resize": {"antialias": (0,), "keep_aspect_ratio_policy": ("stretch",), "mode": ("nearest", "linear")},
        "ScatterND": {"reduction": ("none",)},
        "TopK": {"sorted": (1,)},
    },
    ranks={"AveragePool": range(4, 6), "MaxPool": range(4, 6), "GridSample": range(4, 5)},
    has_float64=False,
    has_uint8=False,
)

TARGETS = {
    "onnxruntime-1.11": _ONNXRUNTIME_1_11,
    # Its WebAssembly backend is ONNX Runtime's CPU code, with every kernel.
    "web": Target(),
    "unity": _UNITY,
    "tensorrt": _TENSORRT,
}


def validate(opset: int | None, target: str | None) -> int:
    """The opset to write: the one asked for, or else the target's default."""
    if target is not None and target not in TARGETS:
        raise InputError(f"Unknown target {target!r}. Use one of: {', '.join(TARGETS)}.")
    limits = Target() if target is None else TARGETS[target]
    if opset is None:
        return limits.default_opset
    if not isinstance(opset, int) or opset not in OPSETS:
        raise InputError(f"Opset {opset!r} cannot be written. Use one from {OPSETS[0]} to {OPSETS[-1]}.")
    if opset not in limits.opsets:
        raise InputError(
            f"The target {target} takes opsets up to {limits.opsets[-1]}, not {opset}. "
            "Drop the opset to get one that fits."
        )
    return opset
