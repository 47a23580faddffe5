"""Plain float64 NumPy twins of every operation: the specification that the kernels are tested against.

Each twin takes the arguments of its namesake, less ``out`` and ``needs``, and returns float64; `dropout`
takes the mask instead of drawing one. The twins are written to be read: they check nothing, and they allocate freely.
"""

# ruff: noqa: F403 (each family lists its own twins)
from fastnorm.reference._attention import *
from fastnorm.reference._common import Array as Array
from fastnorm.reference._common import Ints as Ints
from fastnorm.reference._common import Padding as Padding
from fastnorm.reference._conv import *
from fastnorm.reference._dropout import *
from fastnorm.reference._elementwise import *
from fastnorm.reference._gemm import *
from fastnorm.reference._loss import *
from fastnorm.reference._norm import *
from fastnorm.reference._pool import *
from fastnorm.reference._reduce import *
from fastnorm.reference._softmax import *
