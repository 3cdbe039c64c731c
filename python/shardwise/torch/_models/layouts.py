"""Lays out a whole model: describes it to the C++ policies or to the search, and marks it."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

import shardwise as sw
from shardwise import _core
from shardwise._leaves import encodable
from shardwise.torch._api import drop_old_mark, mark_sharding, unwrap
from shardwise.torch._device.storage import Fitting
from shardwise.torch._models import arguments as _arguments
from shardwise.torch._models import auto as _auto
from shardwise.torch._models import members as _members
from shardwise.torch._models import optimizer_state as _optimizer_state
from shardwise.torch._models import precision as _precision
from shardwise.torch._models import sequence as _sequence
from shardwise.torch._models.arguments import BatchAxes
from shardwise.torch._models.stacked_experts import stacked_experts

M = TypeVar("M", bound=torch.nn.Module)
Layout = list[sw.Sharding | None]  # in the order of `model.parameters()`

WAY_TO_FIT = (
    "Use more devices or fewer annotations, use microbatches or a smaller batch, or raise "
    "the limit. The error's plan has the details."
)


def shard_module(
    model: M,
    mesh: sw.Mesh,
    layout: str | Mapping[str, Any] = "axes",
    example: Mapping[str, Any] | None = None,
    memory_limit: float | str | None = None,
    microbatches: int | str | None = None,
    compute_dtype: torch.dtype | None = None,
    schedule: str | None = None,
) -> M:
    """Moves the model to the mesh device, marks its parameters, and returns it.

    "axes" goes by the names of the mesh's axes. "replica" splits the batch and the optimizer's
    state. "data" splits the weights too. "model" splits heads, hidden units and words, and the
    sequence between layers. "expert" splits the experts of a mixture, and is like "data" elsewhere.
    "context" splits the sequence, and the weights as "data" does.

    A dict maps patterns, such as "*.mlp.up.weight", to specs. The first pattern that matches one
    of a parameter's names decides, and parameters that none matches are left to propagation.

    "fsdp" splits each parameter that has no annotation yet, and the batch, over the mesh's first
    axis. "tensor" follows a transformers model's own plan over the last axis, and fully shards over
    the others.

    "auto" searches for the layouts of all that has no annotation yet, the batch included, that make
    an AdamW step on `example` fastest within `memory_limit`. `example` holds forward's
    keyword arguments. If no gradient is needed, as under `no_grad`, the step is one forward pass.

    `memory_limit`, per device, and `microbatches` hold for every later step, as they do in `jit`.
    The rows are those of forward's main input, and the count is capped at the rows there are.

    On a mesh with `stages` the model is a pipeline. Its first step puts each weight on a stage, and
    the layouts apply to the other axes. `microbatches` is "auto" there unless it is given, and
    `schedule` is as in `jit`.

    With `compute_dtype`, the model computes in that dtype, and its weights, gradients and optimizer
    state keep theirs.

    Parameters on the meta device become placeholders, for `load` to fill. After an error, nothing
    has been marked.
    """
    module = _members.module_of("shard_module", model)
    if not isinstance(mesh, sw.Mesh):
        raise sw.ShardingError(f"shard_module: the mesh is {mesh!r}. Give an sw.Mesh.")
    _precision.check(compute_dtype)
    _check_stages(mesh, layout, schedule)
    limit, count = _core.memory_limit_of(memory_limit), _core.microbatches_of(microbatches)
    # With the batch in one piece, only one stage would work at a time.
    default = Fitting(microbatches=_core.microbatches_of("auto") if _is_pipeline(mesh) else None)
    for tensor in _members.members(module).values():
        drop_old_mark(tensor)
    with _arguments.fitting(module, Fitting(limit, count, schedule), default):
        if layout == "auto":
            _mark_by_search(module, mesh, example, limit)
        elif example is None:
            _mark_by_rule(module, mesh, layout)
        else:
            raise sw.ShardingError(
                'shard_module: `example` is for the layout "auto". Leave it out.'
            )
    if compute_dtype is not None:
        _precision.compute_in(module, compute_dtype)
    return model


def _is_pipeline(mesh: sw.Mesh) -> bool:
    return mesh.stages is not None and mesh.shape[mesh.stages] > 1


def _check_stages(mesh: sw.Mesh, layout: object, schedule: str | None) -> None:
    _core.check_schedule(schedule)
    if schedule is not None and mesh.stages is None:
        raise sw.ShardingError(
            f"shard_module: a schedule is for a pipeline, and {mesh} has no stages. Give the mesh "
            'an axis for them, with stages="stage", or leave the schedule out.'
        )
    if layout == "auto" and mesh.stages is not None:
        raise sw.ShardingError(
            'shard_module: "auto" does not search the layouts of a pipeline. Give "axes", for '
            "which `shardwise plan --devices` finds the sizes of the axes, or leave out `stages`."
        )


def _mark_by_rule(module: torch.nn.Module, mesh: sw.Mesh, layout: str | Mapping[str, Any]) -> None:
    if isinstance(layout, Mapping):
        arguments = _arguments.by_patterns(module, mesh, layout)
        mark(module, by_patterns(module, mesh, layout))
        _arguments.mark(module, arguments)
    elif layout == "axes":
        _mark_by_axes(module, mesh)
    elif layout == "fsdp":
        axes = _core.axes_within_stage(mesh)
        mark(module, _core.fully_sharded(describe(module), mesh, axes[:1]))
        _arguments.mark(module, {}, BatchAxes(mesh, axes[0]) if axes else None)
    elif layout == "tensor":
        way_out = 'Give "auto", or a dict from patterns to specs.'
        mark(module, tensor_parallel(module, mesh, "shard_module: ", way_out))
        rows = tuple(_core.axes_within_stage(mesh)[:-1])
        _arguments.mark(module, {}, BatchAxes(mesh, rows) if rows else None)
    else:
        raise sw.ShardingError(
            f'shard_module: {layout!r} is no layout. Give "axes", "auto", "fsdp", "tensor", or a '
            "dict from patterns to specs."
        )


def _mark_by_axes(model: torch.nn.Module, mesh: sw.Mesh) -> None:
    uses = _core.AxisUses(mesh)
    role_of = _roles_by_plan(model) or (lambda _: _core.Role.OTHER)
    layout = _core.by_axis_names(describe(model, role_of=role_of), mesh)
    mark(model, layout)
    rows = tuple(uses.batch) or None
    context = uses.context[0] if uses.context else None
    _arguments.mark(model, {}, BatchAxes(mesh, rows, context) if rows or context else None)
    experts = stacked_experts(model)
    for weight, own in zip(model.parameters(), layout, strict=True):
        if own is not None and uses.replica:
            state = _core.optimizer_state_layout(own, weight in experts)
            _optimizer_state.split(weight, own, state)
    if sequence := (*uses.context, *uses.model):
        _sequence.split_between_layers(model, mesh, rows, sequence)


def _mark_by_search(
    model: torch.nn.Module, mesh: sw.Mesh, example: object, memory_limit: int | None
) -> None:
    if not isinstance(example, Mapping):
        raise sw.ShardingError(
            f'shard_module: "auto" needs a batch to search with, but `example` is a '
            f"{type(example).__name__}. Give forward's keyword arguments, as a dict."
        )
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())
    try:
        choice = _auto.search(model, mesh, example, memory_limit, trains, autocast=None)
    except sw.MemoryLimitError as error:
        if error.plan is not None:
            # The message ends with advice for a caller of jit, which does not apply here.
            cause = str(error).removeprefix("jit: ").rpartition("\n")[0]
            error.args = (f"shard_module: {cause}\n{WAY_TO_FIT}",)
        raise
    members = _members.members(model)
    for name, sharding in choice.members.items():
        if annotation_of(members[name]) != sharding:  # it has none, or leaves dimensions open
            _members.assign(members[name], sw.shard(unwrap(members[name]), sharding))
    _arguments.mark(model, {name: (s.mesh, s.spec) for name, s in choice.arguments.items()})


def patterns(model: torch.nn.Module) -> dict[str, Any]:
    """The model's annotations as a layout for `shard_module`, in a form that JSON can hold.

    Layers that are laid out alike share a pattern. "forward(name)" stands for that argument.
    """
    module = _members.module_of("patterns", model)
    arguments = {name: spec for name, (_, spec) in _arguments.specs_of(module).items()}
    return _arguments.as_patterns(arguments) | _core.patterns_of(describe(module))


def describe(
    model: torch.nn.Module,
    shardings: Mapping[str, sw.Sharding] | None = None,
    role_of: Callable[[str], _core.Role] = lambda _: _core.Role.OTHER,
) -> list[_core.ModelParameter]:
    """The model's parameters as plain data. `shardings`, by name, replace their annotations."""
    tied = _members.names_by_tensor(dict(model.named_parameters(remove_duplicate=False)))
    experts = stacked_experts(model)
    return [
        _core.ModelParameter(
            [encodable(name) for name in names],
            tuple(parameter.shape),
            annotation_of(parameter) if shardings is None else shardings.get(names[0]),
            role_of(names[0]),
            experts.get(parameter),
        )
        for parameter, names in tied.items()
    ]


def mark(model: torch.nn.Module, layout: Layout) -> None:
    names = [name for name, _ in model.named_parameters()]
    _members.move_to_mesh(model)
    for name, sharding in zip(names, layout, strict=True):
        if sharding is not None:
            mark_sharding(model.get_parameter(name), sharding)


def _planned_part(model: torch.nn.Module) -> tuple[str, Any]:
    """The transformers model that this is or wraps, with its name. None if there is none."""
    return next(
        ((n, m) for n, m in model.named_modules() if hasattr(type(m), "tp_plan")), ("", None)
    )


def _roles_by_plan(model: torch.nn.Module) -> Callable[[str], _core.Role] | None:
    """Each parameter's role in transformers' tensor-parallel plan, if the model has one."""
    prefix, planned = _planned_part(model)
    own = {} if planned is None else planned.config.get_text_config().base_model_tp_plan or {}
    if not any("colwise" in style for style in own.values()):
        return None
    styles = planned.tp_plan | planned.ep_plan

    def role_of(name: str) -> _core.Role:
        is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
        name = name.removeprefix(prefix + ".").replace(".base_layer.", ".")  # where PEFT keeps it
        names = [name, name.rpartition(".")[0]]
        style = next((s for p, s in styles.items() if fnmatch.filter(names, p)), "")
        if style == "grouped_gemm" or is_table:
            return _core.Role.TABLE
        if "colwise" in style:
            return _core.Role.COLUMN_PARALLEL
        return _core.Role.ROW_PARALLEL if "rowwise" in style else _core.Role.OTHER

    return role_of


def tensor_parallel(model: torch.nn.Module, mesh: sw.Mesh, op: str, way_out: str) -> Layout:
    role_of = _roles_by_plan(model)
    if role_of is None:
        planned = _planned_part(model)[1]
        kind = type(model if planned is None else planned).__name__
        raise sw.ShardingError(
            f"{op}transformers has no tensor-parallel plan for {kind}. {way_out}"
        )
    if not (axes := _core.axes_within_stage(mesh)):
        raise sw.ShardingError(
            f'{op}{mesh} has no axis for tensor parallelism. Add one, such as "model".'
        )
    *others, axis = axes
    return _core.tensor_parallel(describe(model, role_of=role_of), mesh, axis, others)


def annotation_of(tensor: torch.Tensor) -> sw.Sharding | None:
    return unwrap(tensor).annotation if _members.is_on_mesh(tensor) else None


def by_patterns(model: torch.nn.Module, mesh: sw.Mesh, patterns: Mapping[str, Any]) -> Layout:
    """The layout from the patterns that name parameters, and not arguments of forward."""
    own = {p: _with_splits(spec) for p, spec in patterns.items() if _arguments.name_in(p) is None}
    return _core.layout_by_patterns(describe(model), mesh, own)


def _with_splits(spec: Any) -> Any:
    """JSON holds an uneven cut as {"axes": ..., "sizes": [...]}."""
    if not isinstance(spec, (tuple, list)):
        return spec
    return [
        sw.Split(entry["axes"], sizes=entry["sizes"])
        if isinstance(entry, dict) and entry.keys() == {"axes", "sizes"}
        else entry
        for entry in spec
    ]
