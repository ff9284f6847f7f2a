"""Every form that A or Z may take, behind one interface: float64 products with rows of vectors."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Operator:
    """A matrix given by its products, in torch. Gradients reach whatever tensors the functions use.

    `matvec` maps rows (k, shape[1]) to rows (k, shape[0]), in the dtype of b or y. `nnls` also needs
    `rmatvec`, the transpose. `diagonal` is that of A, or of Z'Z; without it a few products estimate it.
    """

    matvec: Callable[[Tensor], Tensor]
    shape: tuple[int, int]
    _: KW_ONLY
    rmatvec: Callable[[Tensor], Tensor] | None = None
    diagonal: Tensor | None = None

    def __post_init__(self) -> None:
        if len(self.shape) != 2:
            raise ValueError(f"shape must be (rows, columns), got {self.shape}")
        if self.diagonal is not None and self.diagonal.shape != (self.shape[1],):
            raise ValueError(f"diagonal must have shape ({self.shape[1]},), got {tuple(self.diagonal.shape)}")


def is_implicit(matrix: Any) -> bool:
    """Whether the matrix is sparse or an operator."""
    if isinstance(matrix, Tensor):
        return matrix.layout != torch.strided
    return isinstance(matrix, Operator | LinearOperator) or sparse.issparse(matrix)


def work_device(like: Any) -> torch.device:
    """Where float64 work for this array or tensor can run. Apple's GPUs have no float64."""
    return like.device if isinstance(like, Tensor) and like.device.type != "mps" else CPU


def as_array(value: np.ndarray | Tensor) -> np.ndarray:
    """Contiguous, writable float64 on the host. Numba would compile a kernel anew for any other kind."""
    if isinstance(value, Tensor):
        # Tensor.numpy would pin a parameter's storage, which FSDP needs to resize.
        value = np.from_dlpack(value.detach().cpu().double())
    array = np.ascontiguousarray(value, np.float64)
    return array if array.flags.behaved else array.copy()


def as_tensor(array: Any, device: torch.device = CPU) -> Tensor:
    """A float64 tensor with no gradient, which shares memory where torch allows that."""
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(as_array(array))
    return array.detach().to(device).double()


def take_stack(stack: Any, problems: Any, count: int) -> Any:
    """The matrices of some of `count` problems: one if they all share it, and otherwise one for each."""
    owners = problems // (count // len(stack))
    first = int(owners[0])
    return stack[first : first + 1] if first == owners[-1] else stack[owners]


def grouped_product(rows: Tensor, stack: Tensor) -> Tensor:
    """Each row times its own matrix of the stack."""
    if stack.shape[0] == 1:
        return rows @ stack[0]
    grouped = rows.reshape(stack.shape[0], rows.shape[0] // max(stack.shape[0], 1), rows.shape[1])
    return (grouped @ stack).flatten(0, 1)


class Matrix:
    """The base knows products alone. Forms that hold their entries say more."""

    shape: tuple[int, int]
    device = CPU
    count = 1  # distinct matrices: one for all problems, or one each
    is_rough = False  # its products are rounded to float32

    def times(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def transposed_times(self, r: Tensor) -> Tensor:
        raise NotImplementedError

    def diagonal(self, gram: bool) -> Tensor | None:
        """(count, n): the diagonal of the matrix or of its Gram matrix, if that is known."""
        return None

    def dense(self, gram: bool) -> Tensor:
        """(count, rows, n): the matrix or its Gram matrix."""
        columns = []
        for block in torch.arange(self.shape[1], device=self.device).split(64):
            image = self.times(torch.nn.functional.one_hot(block, self.shape[1]).double())
            columns.append(self.transposed_times(image) if gram else image)
        return torch.cat(columns).T.contiguous()[None]

    def entries(self) -> np.ndarray:
        """The matrix as a dense stack on the host."""
        return as_array(self.dense(gram=False))

    def symmetrised(self, unit: Tensor) -> tuple["Matrix", Tensor]:
        """The symmetric part, and the largest entry of the rest after scaling by `unit` on both sides."""
        return self, unit.new_zeros(self.count)

    def take(self, problems: Any, count: int) -> "Matrix":
        return self


class DenseMatrix(Matrix):
    def __init__(self, source: np.ndarray | Tensor, device: torch.device = CPU) -> None:
        self.source = as_array(source) if device == CPU else as_tensor(source, device)
        self.count, self.shape, self.device = len(source), (source.shape[1], source.shape[2]), device

    @cached_property
    def stack(self) -> Tensor:
        return as_tensor(self.source, self.device)

    def entries(self) -> np.ndarray:
        return as_array(self.source)

    def times(self, x: Tensor) -> Tensor:
        return grouped_product(x, self.stack.mT)

    def transposed_times(self, r: Tensor) -> Tensor:
        return grouped_product(r, self.stack)

    def diagonal(self, gram: bool) -> Tensor:
        return self.stack.square().sum(1) if gram else self.stack.diagonal(dim1=1, dim2=2)

    def dense(self, gram: bool) -> Tensor:
        return self.stack.mT @ self.stack if gram else self.stack

    def symmetrised(self, unit: Tensor) -> tuple[Matrix, Tensor]:
        skew = (self.stack - self.stack.mT).abs_().mul_(unit[:, None]).mul_(unit[:, :, None]).amax((1, 2))
        return DenseMatrix((self.stack + self.stack.mT).mul_(0.5), self.device) if skew.any() else self, skew

    def take(self, problems: Any, count: int) -> Matrix:
        return DenseMatrix(take_stack(self.source, np.array(problems.tolist()), count), self.device)


class SciPyOperator(Matrix):
    def __init__(self, source: Any, device: torch.device) -> None:
        self.source, self.shape, self.device = source, source.shape, device

    def times(self, x: Tensor) -> Tensor:
        return self._apply(self.source, x)

    def transposed_times(self, r: Tensor) -> Tensor:
        try:
            return self._apply(self.source.T, r)
        except NotImplementedError as error:
            raise ValueError("nnls needs the transpose too: give the LinearOperator an rmatvec") from error

    def _apply(self, source: Any, x: Tensor) -> Tensor:
        rows = x.cpu().numpy()
        # A copy, because an operator may hand back its argument or a buffer that it uses again.
        result = np.array((source @ rows[0])[None] if len(x) == 1 else (source @ rows.T).T, order="C")
        return as_tensor(result, self.device)


class SciPySparse(SciPyOperator):
    def __init__(self, source: Any, device: torch.device) -> None:
        source = sparse.csr_array(source, dtype=np.float64)
        # SciPy would sort the caller's arrays in place.
        super().__init__(source if source.has_canonical_format else source.copy(), device)

    def diagonal(self, gram: bool) -> Tensor:
        return as_tensor(self.source.power(2).sum(0) if gram else self.source.diagonal(), self.device)[None]

    def dense(self, gram: bool) -> Tensor:
        if gram and 10 * self.source.nnz > self.shape[0] * self.shape[1]:
            # So many entries are quicker to multiply as an array.
            return DenseMatrix(self.source.toarray()[None], self.device).dense(gram)
        return as_tensor((self.source.T @ self.source if gram else self.source).toarray(), self.device)[None]

    def symmetrised(self, unit: Tensor) -> tuple[Matrix, Tensor]:
        skew, scale = (self.source - self.source.T).tocoo(), unit[0].cpu().numpy()
        worst = np.abs(skew.data * scale[skew.row] * scale[skew.col]).max(initial=0.0)
        matrix = SciPySparse(self.source - 0.5 * skew, self.device) if worst else self
        return matrix, unit.new_full((1,), worst)


class DeviceSparse(SciPySparse):
    """A sparse tensor on a GPU: products run there, and the one-off checks use a copy on the host."""

    def __init__(self, source: Any, tensor: Tensor) -> None:
        super().__init__(source, tensor.device)
        self.forward, self.backward = tensor, tensor.T.coalesce()

    def times(self, x: Tensor) -> Tensor:
        return (self.forward @ x.T).T.contiguous()

    def transposed_times(self, r: Tensor) -> Tensor:
        return (self.backward @ r.T).T.contiguous()


class TorchOperator(Matrix):
    def __init__(self, source: Operator, like: Tensor, device: torch.device) -> None:
        self.source, self.shape, self.like, self.device = source, source.shape, like, device
        self.is_rough = like.dtype != torch.float64

    def times(self, x: Tensor) -> Tensor:
        return self._apply("matvec", x, self.shape[0])

    def transposed_times(self, r: Tensor) -> Tensor:
        return self._apply("rmatvec", r, self.shape[1])

    def diagonal(self, gram: bool) -> Tensor | None:
        return None if self.source.diagonal is None else as_tensor(self.source.diagonal, self.device)[None]

    def _apply(self, name: str, x: Tensor, width: int) -> Tensor:
        function = getattr(self.source, name)
        if function is None:
            raise ValueError("nnls needs the transpose too: pass Operator(matvec, shape, rmatvec=...)")
        # Z'Zx can leave float32's range though Z and x are well inside it. A power of two scales exactly.
        size = 2.0 ** x.abs().amax(1, keepdim=True).frexp().exponent.double() if self.is_rough else 1.0
        with torch.no_grad(), torch.autocast(self.like.device.type, enabled=False):
            result = function((x / size).to(self.like.dtype).to(self.like.device))
        if result.shape != (len(x), width):
            expected = (len(x), width)
            raise ValueError(f"{name} must map {tuple(x.shape)} to {expected}, got {tuple(result.shape)}")
        return as_tensor(result, self.device) * size


def as_matrix(source: Any, like: Any, device: torch.device) -> Matrix:
    """Wrap a flat batch's matrix, for products on `device`. An `Operator` is given tensors like `like`."""
    if isinstance(source, np.ndarray) or not is_implicit(source):
        return DenseMatrix(source, device)
    if isinstance(source, Operator):
        return TorchOperator(source, like, device)
    if isinstance(source, LinearOperator):
        return SciPyOperator(source, device)
    if sparse.issparse(source):
        return SciPySparse(source, device)
    tensor = as_tensor(source.detach().to_sparse_coo(), device).coalesce()
    host = sparse.coo_array((tensor.values().cpu().numpy(), tensor.indices().cpu().numpy()), tensor.shape)
    return SciPySparse(host, device) if device == CPU else DeviceSparse(host, tensor)
