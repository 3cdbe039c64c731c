"""Every private PyTorch name that the device leans on, and the versions known to have them."""

import contextlib
import ctypes
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
import torch._dynamo

OLDEST, NEWEST = (2, 11), (2, 16)
OVERRIDE = "SHARDWISE_ALLOW_UNTESTED_TORCH"


def check_version(version: str) -> None:
    """Refuses a version that is too old, and warns of one that is too new."""
    release = tuple(int(part) for part in version.split(".")[:2])
    if OLDEST <= release <= NEWEST:
        return
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    problem = f"shardwise.torch is tested with PyTorch {oldest} to {newest}, and this is {version}."
    install = f"pip install 'torch=={newest}.*'"
    if release < OLDEST and os.environ.get(OVERRIDE) != "1":
        raise ImportError(f"{problem} Run `{install}`, or set {OVERRIDE}=1 to try this one.")
    warnings.warn(
        f"{problem} It leans on private parts of PyTorch, so if anything fails or gives other "
        f"values, run `{install}`.",
        stacklevel=2,
    )


check_version(torch.__version__)

_C: Any = torch._C

# An OpOverload, such as aten.add.Tensor.
Op = Any
F = TypeVar("F", bound=Callable[..., Any])

# ---- Tensors

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
get_data: Any = _C.TensorBase.data.__get__
set_data: Any = _C.TensorBase.data.__set__
make_subclass: Any = torch.Tensor._make_subclass
no_subclass_functions: Any = _C.DisableTorchFunctionSubclass
set_negative_bit: Any = _C._set_neg
set_conjugate_bit: Any = _C._set_conj
print_options: Any = torch._tensor_str.PRINT_OPTS
printing_with: Any = torch._tensor_str.printoptions

_PYTHON_KEYS: int = (
    _C.DispatchKeySet(_C.DispatchKey.Python) | _C.DispatchKeySet(_C.DispatchKey.PythonTLSSnapshot)
).raw_repr()
_MAX_IMPL_WORDS = 32


def _keys_of(tensor: torch.Tensor) -> int:
    return int(_C._dispatch_keys(tensor).raw_repr())


def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """`detach().requires_grad_()`, which `torch.vmap` refuses."""
    leaf = tensor.data
    _C.TensorBase.requires_grad.__set__(leaf, True)
    return leaf


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    return _keys_of(tensor) & _PYTHON_KEYS != 0


def _word_of(tensor: torch.Tensor, index: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(tensor._cdata + 8 * index)


def _find_keys() -> int:
    """Which word of a TensorImpl holds its dispatch keys. Two tensors must agree on it."""
    probes = [torch.empty(0, device=device) for device in ("cpu", "meta")]
    for index in range(_MAX_IMPL_WORDS):
        if all(_word_of(probe, index).value == _keys_of(probe) for probe in probes):
            return index
    raise ImportError(
        f"shardwise.torch does not know how PyTorch {torch.__version__} stores a tensor. Run "
        f"`pip install 'torch=={NEWEST[0]}.{NEWEST[1]}.*'`."
    )


_KEYS_WORD = _find_keys()


def set_python_dispatch(tensor: torch.Tensor, is_on: bool) -> None:
    """`TensorImpl::set_python_dispatch`, which has no binding and is not exported.

    PyTorch calls it once, when it makes the Python object. The only public way to change it is to
    swap in another TensorImpl, which graphs, views, hooks and `grad` would not follow.
    """
    word = _word_of(tensor, _KEYS_WORD)
    word.value = word.value | _PYTHON_KEYS if is_on else word.value & ~_PYTHON_KEYS


def replace_data_setter(setter: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Replaces the setter for all tensors, since assigning to `data` does not reach dispatch."""
    tensors: Any = torch.Tensor
    tensors.data = property(get_data, setter)


def convert_modules_by_data(tensor_type: type[torch.Tensor]) -> None:
    """Has `Module.to` assign this type to `data`. It would swap a type that Dynamo can trace."""
    modules: Any = torch.nn.modules.module
    swaps = modules.is_traceable_wrapper_subclass
    modules.is_traceable_wrapper_subclass = lambda t: not isinstance(t, tensor_type) and swaps(t)


# ---- Ops


def schema_of(op: Op) -> Any:
    return op._schema


def is_view(op: Op) -> bool:
    """Whether the result shares its first argument's memory, even if autograd is not told."""
    return bool(op.is_view) or op is torch.ops.aten._unsafe_view.default


def _kernel(op: Op, key: str) -> Callable[..., Any] | None:
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return functools.partial(op._op_dk, getattr(_C.DispatchKey, key))


def raises_versions(op: Op) -> bool:
    """Whether PyTorch raises the versions of what `op` writes, before the device gets the call."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView"))


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """The definition of an op that has no gradient of its own, in other ops."""
    return _kernel(op, "CompositeImplicitAutograd")


def plain_kernel(op: Op) -> Callable[..., Any]:
    """`composite_kernel`, for an op that is known to have one."""
    kernel = composite_kernel(op)
    assert kernel is not None
    return kernel


def generic_kernel(op: Op) -> Callable[..., Any] | None:
    """The kernel that PyTorch offers to every backend, which calls other ops."""
    if torch.Tag.view_copy in op.tags:
        return _kernel(op, "CompositeExplicitAutogradNonFunctional")
    return _kernel(op, "CompositeExplicitAutograd")


def decomposition(op: Op) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


# ---- Registration

_pending = threading.local()


class _Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        # The engine calls this while it unwinds from an exception of backward, which is still set.
        # Returning with it would abort the process. ctypes raises it here, where it can be kept.
        try:
            _raise_pending_error()
        except BaseException as error:
            _pending.error = error
        return _PRIVATE_USE


_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
_PRIVATE_USE = _C._autograd.DeviceType.PrivateUse1


def register_device(name: str, module: object) -> None:
    taken = _C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(
            f"shardwise.torch needs PyTorch's one slot for an outside device, but {taken!r} has "
            "it. Use the two in separate processes."
        )
    untraced(_Guard.type_)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        name, module, device_guard=_Guard()
    )


def define_accelerator(**functions: Callable[..., Any]) -> None:
    """Replaces the C++ functions behind `torch.accelerator`, which need a device written in C++."""
    for name, function in functions.items():
        setattr(_C, f"_accelerator_{name}", function)


_hiding = threading.local()


def _current_accelerator(find: Any = _C._accelerator_getAccelerator) -> Any:
    if not getattr(_hiding, "is_on", False):
        return find()
    return torch.device("cuda") if torch.cuda.is_available() else None


@contextlib.contextmanager
def without_accelerator() -> Iterator[None]:
    """Has `torch.accelerator` name the device that it named before this one was registered."""
    was_on, _hiding.is_on = getattr(_hiding, "is_on", False), True
    try:
        yield
    finally:
        _hiding.is_on = was_on


def choose_process_groups_as_before() -> None:
    """The mesh needs no process group, so a default one is for the CPU or a GPU."""
    define_accelerator(getAccelerator=_current_accelerator)
    if torch.distributed.is_available():
        config: Any = torch.distributed.distributed_c10d.BackendConfig
        config.__init__ = without_accelerator()(config.__init__)


def prefer_list_ops(tensor_type: type[torch.Tensor]) -> None:
    """Has optimizers and clipping default to their `foreach` forms for this type."""
    importlib.import_module("torch.optim.optimizer")._foreach_supported_types.append(tensor_type)
    torch.utils._foreach_utils._foreach_supported_types.append(tensor_type)


# ---- Autograd


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Has `backward` and `autograd.grad` call `wrapper(engine, outputs, inputs, accumulates)`."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        def engine() -> Any:
            with _kept_error():
                return run(*args, **kwargs)

        return wrapper(engine, args[0], args[4], kwargs["accumulate_grad"])

    autograd._engine_run_backward = untraced(run_backward)


@contextlib.contextmanager
def _kept_error() -> Iterator[None]:
    _pending.error = None
    try:
        yield
    except SystemError:
        if _pending.error is None:
            raise
        raise _pending.error from _pending.error.__cause__
    finally:
        _pending.error = None


# Autograd numbers the nodes of each thread in the order that it makes them.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    """The node whose backward is running, or None."""
    return _C._current_autograd_node()


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_in_torch_func() -> bool:
    return bool(_C._are_functorch_transforms_active())


def is_under_transform() -> bool:
    """Whether forward mode, one of `torch.func`'s transforms or a mode would see each op."""
    return bool(is_in_forward_mode() or is_in_torch_func() or _C._len_torch_dispatch_stack())


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


# Whether the backward pass that is running was asked to retain its graph.
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def recomputation() -> int | None:
    """Identifies the forward work that backward is doing again, as for a checkpoint, if it is."""
    if _C._current_graph_task_id() == -1:
        return None
    # The forward of an autograd.Function turns both kinds of gradient off, and backward only one.
    if not torch.is_grad_enabled() and _C._is_fwd_grad_enabled():
        return None
    node = running_node()
    return None if node is None else number_of(node)


# ---- torch.compile


# PyTorch's decorators, with the types that they lack.
class _Decorator(Protocol):
    def __call__(self, function: F, /) -> F: ...


outside_graphs: _Decorator = torch.compiler.disable
constant_in_graphs: _Decorator = torch.compiler.assume_constant_result
whole_in_graphs: _Decorator = torch.compiler.allow_in_graph


def register_compile_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name)
    # Otherwise `torch.tensor(..., device="mesh")` would make a real tensor among the fake ones.
    fakes: Any = torch._subclasses.fake_tensor
    if hasattr(fakes, "_avoid_device_init"):
        fakes._avoid_device_init = lambda: True
    else:  # before PyTorch 2.16
        fakes.FakeTensorMode.avoid_device_init = property(lambda mode: True)


def declare_constant(kind: type) -> None:
    """Lets compiled code pass objects of this type to a function that is `constant_in_graphs`."""
    torch.utils._pytree.register_constant(kind)


def precede_inductor(backend: Callable[..., Any]) -> None:
    """Offers each graph of the default backend to this one, which returns None to decline it."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def call(self: Any, graph: Any, examples: Any, **options: Any) -> Any:
        compiled = backend(graph, examples)
        return inductor(self, graph, examples, **options) if compiled is None else compiled

    wrapper.__call__ = call


def mode_of_fake(fake: torch.Tensor) -> Any:
    return torch._subclasses.fake_tensor.maybe_get_fake_mode(fake)


def is_tracked_setting(target: object) -> bool:
    """Whether a node of a captured graph with no inputs sets only the grad mode or autocast."""
    enter_autocast = torch.amp.autocast_mode._enter_autocast
    return target in (_C._set_grad_enabled, enter_autocast, _C._log_api_usage_once)


@contextlib.contextmanager
def keeping_autocast_depth() -> Iterator[None]:
    """Leaves the regions of autocast that a captured graph has entered, if it fails inside them."""
    depth = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        while torch.autocast_decrement_nesting() >= depth:
            pass


def runs_users_code(target: object) -> bool:
    """Whether a node of a captured graph is a custom op, or one that takes functions."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return not target._qualified_op_name.startswith("aten::")
    if isinstance(target, torch._ops.OpOverload):
        return bool(target.namespace != "aten")
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_captured_data_setter(target: object) -> bool:
    return target is getattr(torch.ops.aten, "shallow_copy_data_", None)  # older ones call set_


def is_captured_checkpoint(target: object) -> bool:
    return target is torch.ops.higher_order.tag_activation_checkpoint


def untraced(function: F) -> F:
    """Keeps Dynamo out of `function` and all that it calls, at no cost per call."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, never)
    return function
