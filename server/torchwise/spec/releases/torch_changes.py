"""What `deprecations.tsv` cannot tell: versions, replacements, retired arguments, and names that are gone."""

from __future__ import annotations

from torchwise.spec.releases.api_change import ApiChange, Form, Repair, Rewrite, Version, renamed

_F = "torch.nn.functional"
_INITIALISERS = (
    "constant dirac eye kaiming_normal kaiming_uniform normal orthogonal sparse uniform xavier_normal xavier_uniform"
)
_TRANSFORMS = "functionalize grad grad_and_value hessian jacfwd jacrev jvp vjp vmap"
#: Each loss function, its layer, and how many positional arguments each takes before `size_average`.
_LOSSES = (
    ("binary_cross_entropy", 3, "BCELoss", 1),
    ("binary_cross_entropy_with_logits", 3, "BCEWithLogitsLoss", 1),
    ("cosine_embedding_loss", 4, "CosineEmbeddingLoss", 1),
    ("cross_entropy", 3, "CrossEntropyLoss", 1),
    ("hinge_embedding_loss", 3, "HingeEmbeddingLoss", 1),
    ("kl_div", 2, "KLDivLoss", 0),
    ("l1_loss", 2, "L1Loss", 0),
    ("margin_ranking_loss", 4, "MarginRankingLoss", 1),
    ("mse_loss", 2, "MSELoss", 0),
    ("multi_margin_loss", 5, "MultiMarginLoss", 3),
    ("multilabel_margin_loss", 2, "MultiLabelMarginLoss", 0),
    ("multilabel_soft_margin_loss", 3, "MultiLabelSoftMarginLoss", 1),
    ("nll_loss", 3, "NLLLoss", 1),
    ("poisson_nll_loss", 4, "PoissonNLLLoss", 2),
    ("smooth_l1_loss", 2, "SmoothL1Loss", 0),
    ("soft_margin_loss", 2, "SoftMarginLoss", 0),
    ("triplet_margin_loss", 7, "TripletMarginLoss", 4),
)
_SCHEDULERS = """
    ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR MultiStepLR
    MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR
"""

#: Rows of the generated table that are not worth a hint. TorchScript has no replacement that takes the same code.
IGNORED_PREFIXES = ("torch.jit.",)
SIGNATURES_DEPRECATED = (1, 5)


def _call(
    name: str, deprecated: Version, advice: str, *edits: Rewrite | Repair, removed: Version | None = None
) -> ApiChange:
    return ApiChange(name, deprecated, advice, edits, removed, Form.CALL)


def _gone(name: str, removed: Version, advice: str) -> ApiChange:
    return ApiChange(name, removed, advice, (), removed)


def _omitted(
    name: str, keyword: str, position: int | None, deprecated: Version, advice: str, *edits: Rewrite
) -> ApiChange:
    return ApiChange(name, deprecated, advice, edits, None, Form.OMISSION, keyword, position)


def _same(*keywords: str) -> dict[str, str]:
    return {keyword: keyword for keyword in keywords}


def _mixed_precision(device: str, dtype: str) -> list[ApiChange]:
    old, first = f"torch.{device}.amp", f'"{device}"'
    autocast = Rewrite(
        "torch.amp.autocast", first, named=("enabled", "dtype", "cache_enabled"), changes_class=True, fixed_dtype=dtype
    )
    scaler = Rewrite("torch.amp.GradScaler", first, changes_class=True)
    return [
        ApiChange(f"{old}.autocast", (2, 4), f"use `torch.amp.autocast({first}, ...)`", (autocast,)),
        ApiChange(f"{old}.GradScaler", (2, 4), f"use `torch.amp.GradScaler({first}, ...)`", (scaler,)),
    ]


def _upsampling(old: str, new: str, settings: str, positional: int) -> ApiChange:
    rewrite = Rewrite(new, last=settings, positional=positional, changes_class=not old.startswith(_F))
    return ApiChange(old, (0, 4), f"use `{new}(..., {settings})`", (rewrite,))


def _linalg(
    name: str,
    deprecated: Version,
    new: str,
    *,
    positional: int = 1,
    keywords: dict[str, str] | None = None,
    is_exact: bool = True,
) -> ApiChange:
    to = f"torch.linalg.{new}"
    rewrite = Rewrite(to, positional=positional, keywords=keywords or {}, is_exact=is_exact)
    return ApiChange(f"torch.{name}", deprecated, f"use `{to}`", (rewrite,))


_AUTOGRAD = [
    _call("torch.autograd.Variable", (0, 4), "a tensor needs no wrapper", Repair.UNWRAP_VARIABLE),
    _gone("torch.autograd.gradcheck.zero_gradients", (1, 9), "set `.grad` to None"),
    _call("Tensor.reinforce", (0, 3), "use `torch.distributions` and `log_prob`", removed=(0, 3)),
    *(
        _omitted(
            f"torch.utils.checkpoint.{name}",
            "use_reentrant",
            position,
            (2, 1),
            "pass `use_reentrant=False`, or `True` to keep the old behaviour",
            Rewrite(last="use_reentrant=True"),
            Rewrite(last="use_reentrant=False", is_exact=False),
        )
        for name, position in (("checkpoint", None), ("checkpoint_sequential", 3))
    ),
    *(renamed(f"functorch.{name}", (2, 0), f"torch.func.{name}") for name in _TRANSFORMS.split()),
    ApiChange("functorch.make_functional", (2, 0), "use `torch.func.functional_call`"),
    ApiChange("functorch.make_functional_with_buffers", (2, 0), "use `torch.func.functional_call`"),
    ApiChange("functorch.combine_state_for_ensemble", (2, 0), "use `torch.func.stack_module_state`"),
    renamed(
        "torch.nn.utils.stateless.functional_call",
        (2, 0),
        "torch.func.functional_call",
        lacks=("parameters_and_buffers",),
    ),
]

_DEVICES = [
    *_mixed_precision("cuda", "torch.float16"),
    *_mixed_precision("cpu", "torch.bfloat16"),
    *(
        ApiChange(
            f"torch.cuda.amp.{name}",
            (2, 4),
            f'use `torch.amp.{name}(device_type="cuda")`',
            (Rewrite(f"torch.amp.{name}", last='device_type="cuda"'),),
        )
        for name in ("custom_fwd", "custom_bwd")
    ),
    renamed("torch.cuda.memory_cached", (1, 4), "torch.cuda.memory_reserved"),
    renamed("torch.cuda.max_memory_cached", (1, 4), "torch.cuda.max_memory_reserved"),
    renamed("torch.cuda.reset_max_memory_allocated", (1, 4), "torch.cuda.reset_peak_memory_stats"),
    renamed("torch.cuda.reset_max_memory_cached", (1, 4), "torch.cuda.reset_peak_memory_stats"),
    ApiChange("torch.backends.cuda.sdp_kernel", (2, 3), "use `torch.nn.attention.sdpa_kernel`"),
    ApiChange("torch.has_cuda", (2, 1), "use `torch.backends.cuda.is_built()`"),
    ApiChange("torch.has_mps", (2, 1), "use `torch.backends.mps.is_built()`"),
    ApiChange("torch.set_default_tensor_type", (2, 1), "use `torch.set_default_dtype` and `torch.set_default_device`"),
    renamed("torch.distributed.reduce_op", (1, 0), "torch.distributed.ReduceOp"),
    ApiChange("torch.distributed.all_gather_into_tensor", (2, 13), "use `torch.distributed.all_gather_single`"),
    ApiChange("torch.distributed.reduce_scatter_tensor", (2, 13), "use `torch.distributed.reduce_scatter_single`"),
    ApiChange("torch.distributed.checkpoint.load_state_dict", (2, 2), "use `torch.distributed.checkpoint.load`"),
    ApiChange("torch.distributed.checkpoint.save_state_dict", (2, 2), "use `torch.distributed.checkpoint.save`"),
]

_NETWORKS = [
    *(renamed(f"torch.nn.init.{name}", (0, 4), f"torch.nn.init.{name}_") for name in _INITIALISERS.split()),
    renamed("torch.nn.utils.clip_grad_norm", (0, 4), "torch.nn.utils.clip_grad_norm_"),
    renamed("torch.nn.NLLLoss2d", (0, 4), "torch.nn.NLLLoss"),
    ApiChange("torch.nn.Container", (0, 4), "use `torch.nn.Module`"),
    renamed("torch.nn.parallel.DistributedDataParallelCPU", (1, 3), "torch.nn.parallel.DistributedDataParallel"),
    renamed(f"{_F}.upsample", (0, 4), f"{_F}.interpolate"),
    _upsampling(f"{_F}.upsample_nearest", f"{_F}.interpolate", 'mode="nearest"', 3),
    _upsampling(f"{_F}.upsample_bilinear", f"{_F}.interpolate", 'mode="bilinear", align_corners=True', 3),
    _upsampling("torch.nn.UpsamplingNearest2d", "torch.nn.Upsample", 'mode="nearest"', 2),
    _upsampling("torch.nn.UpsamplingBilinear2d", "torch.nn.Upsample", 'mode="bilinear", align_corners=True', 2),
    ApiChange(
        "torch.nn.utils.weight_norm",
        (2, 1),
        "use `torch.nn.utils.parametrizations.weight_norm`",
        (
            Rewrite(
                "torch.nn.utils.parametrizations.weight_norm",
                positional=1,
                lacks=("name",),  # the companions of another name are unknown
                is_exact=False,  # the weights get other names
                companions=(
                    "remove_weight_norm",
                    "WeightNorm",
                    "weight_g",
                    "weight_v",
                    "_g",
                    "_v",
                    "_forward_pre_hooks",
                ),
                breaks_pickling=True,
            ),
        ),
    ),
    *(_omitted(f"{_F}.{name}", "dim", 1, (0, 3), "pass `dim=`") for name in ("softmax", "log_softmax", "softmin")),
    *(_omitted(f"torch.nn.{name}", "dim", 0, (0, 3), "pass `dim=`") for name in ("Softmax", "LogSoftmax", "Softmin")),
    *(
        ApiChange(
            name, (0, 4), "use `reduction=`", (Repair.STATE_REDUCTION,), None, Form.ARGUMENT, keyword, leading=leading
        )
        for function, in_function, layer, in_layer in _LOSSES
        for name, leading in ((f"{_F}.{function}", in_function), (f"torch.nn.{layer}", in_layer))
        for keyword in ("size_average", "reduce")
    ),
    *(
        ApiChange(
            f"torch.optim.lr_scheduler.{name}",
            (2, 2),
            "read the rate with `get_last_lr()`",
            (Repair.DROP_ARGUMENT,),
            (2, 7),
            Form.ARGUMENT,
            "verbose",
        )
        for name in _SCHEDULERS.split()
    ),
]

#: Still defined after their removal, only to raise.
_STUBS = [
    ("solve", (1, 12), "use `torch.linalg.solve(A, B)`, which takes `A` first and returns only the solution"),
    ("lstsq", (1, 13), "use `torch.linalg.lstsq(A, B).solution`, which takes `A` first"),
    ("eig", (1, 13), "use `torch.linalg.eig`, which returns complex tensors"),
    ("symeig", (2, 0), 'use `torch.linalg.eigh(A, UPLO="U")`, or `eigvalsh` for the values alone'),
]
_LAPACK_NAMES = {
    "gesv": "linalg.solve",
    "potrf": "linalg.cholesky",
    "potri": "cholesky_inverse",
    "potrs": "cholesky_solve",
    "trtrs": "linalg.solve_triangular",
    "btrifact": "linalg.lu_factor",
    "btrisolve": "linalg.lu_solve",
    "gels": "linalg.lstsq",
}
_MATHEMATICS = [
    *(
        _call(f"{owner}.{name}", (1, 9), advice, removed=removed)
        for name, removed, advice in _STUBS
        for owner in ("torch", "Tensor")
    ),
    _linalg(
        "matrix_rank", (1, 9), "matrix_rank", positional=2, keywords={"tol": "tol", "symmetric": "hermitian"}
    )._replace(removed=(1, 13), form=Form.CALL),
    _linalg("cholesky", (1, 9), "cholesky"),
    _linalg("qr", (1, 9), "qr"),
    # `vector_norm` takes no sparse tensor and no `p="nuc"`.
    _linalg(
        "norm",
        (1, 9),
        "vector_norm",
        positional=4,
        keywords={"p": "ord", **_same("dim", "keepdim", "dtype")},
        is_exact=False,
    ),
    ApiChange("torch.chain_matmul", (1, 9), "use `torch.linalg.multi_dot`", (Repair.LIST_ARGUMENTS,)),
    ApiChange("torch.svd", (1, 9), "use `torch.linalg.svd(A, full_matrices=False)`, which returns `V` transposed"),
    ApiChange("torch.lu", (1, 13), "use `torch.linalg.lu_factor`"),
    ApiChange("torch.lu_solve", (1, 13), "use `torch.linalg.lu_solve(LU, pivots, B)`, which takes `B` last"),
    ApiChange("torch.triangular_solve", (1, 11), "use `torch.linalg.solve_triangular(A, B)`, which takes `A` first"),
    *(
        ApiChange(f"Tensor.{name}", deprecated, f"use `torch.linalg.{new}`")
        for name, deprecated, new in (
            ("cholesky", (1, 9), "cholesky"),
            ("qr", (1, 9), "qr"),
            ("matrix_power", (1, 9), "matrix_power"),
            ("lu", (1, 13), "lu_factor"),
            ("lu_solve", (1, 13), "lu_solve"),
            ("triangular_solve", (1, 11), "solve_triangular"),
        )
    ),
    *(
        _gone(f"torch.{name}", (1, 4), f"use `torch.{new}`, whose arguments differ")
        for name, new in _LAPACK_NAMES.items()
    ),
    *(
        _gone(f"torch.{name}", (1, 8), "use the `torch.fft` module, which works on complex tensors")
        for name in ("rfft", "irfft", "ifft")
    ),
    _call("torch.fft", (1, 7), "use `torch.fft.fft` or `fftn`, which work on complex tensors", removed=(1, 8)),
    _omitted(
        "torch.stft",
        "return_complex",
        9,
        (1, 7),
        "pass `return_complex=`",
        Rewrite(last="return_complex=False", is_exact=False),
    )._replace(removed=(2, 0)),
    renamed("torch.ger", (1, 7), "torch.outer"),
    ApiChange("torch.range", (0, 2), "use `torch.arange`, which leaves out the end and follows its arguments' type"),
    _omitted("torch.meshgrid", "indexing", None, (1, 10), 'pass `indexing="ij"`', Rewrite(last='indexing="ij"')),
    ApiChange("Tensor.resize", (0, 4), "use `reshape`"),
    ApiChange("Tensor.resize_as", (0, 4), "use `reshape_as`"),
    *(_gone(f"Tensor.{name}", (2, 13), "named tensors are gone") for name in ("refine_names", "align_to", "align_as")),
]

#: The iterator of a DataLoader has no public name.
LOADER_ITERATOR = "LoaderIterator"
_COLLATE = "torch.utils.data._utils.collate"
_UTILITIES = [
    _call(f"{LOADER_ITERATOR}.next", (1, 13), "use the builtin `next()`", Repair.CALL_NEXT, removed=(1, 13)),
    *(
        renamed(f"{_COLLATE}.{name}", (1, 11), f"torch.utils.data.{name}")
        for name in ("default_collate", "default_convert")
    ),
    ApiChange("torch.testing.assert_allclose", (1, 12), "use `torch.testing.assert_close`, whose checks are stricter"),
    ApiChange(
        "torch.utils._pytree._register_pytree_node",
        (2, 2),
        "use `torch.utils._pytree.register_pytree_node`",
        (Rewrite("torch.utils._pytree.register_pytree_node", positional=3, keywords={}, is_exact=False),),
    ),
    renamed("torch.library.impl_abstract", (2, 4), "torch.library.register_fake", lacks=("qualname",)),
    _gone("torch._six", (2, 0), "use Python's own `str`, `math.inf` and `collections.abc`"),
    _gone("torch.legacy", (1, 0), "use `torch.nn`"),
    _gone("torch.nn.modules.linear._LinearWithBias", (1, 9), "use `torch.nn.Linear`"),
]

CHANGES = [*_AUTOGRAD, *_DEVICES, *_NETWORKS, *_MATHEMATICS, *_UTILITIES]
