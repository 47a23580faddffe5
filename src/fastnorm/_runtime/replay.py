"""The interpreter of recipes, which makes the program for a new shape without running its planner.

A recipe is the integer arithmetic that a planner did, as a tree of instructions. Instruction n of a path leaves its
result in register n. A branch stands wherever the planner looked at a value, and says what it saw.
"""

import numpy as np
from numba import types

from fastnorm._runtime import objects
from fastnorm._runtime.machine import WORD, c_function, leading_zeros, words
from fastnorm._runtime.native import native

# An instruction's words. `left` is a register, and so is `right` unless `is_constant`.
OPCODE, LEFT, RIGHT, IS_CONSTANT, INSTRUCTION_WORDS = range(5)
ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT, AND, OR, SMALLER, LARGER, LESS, GREATER, EQUAL, UNEQUAL = range(14)
# SELECT picks `left` if the register before is true. COPY is `right`. READ is that word of the call's description.
SELECT, FLOOR_POWER, COPY, READ = range(14, 18)
# BRANCH goes on if `left` is `right`; otherwise to the instruction that its last word names, if any.
# FINISH is followed by `left` instructions, each a COPY of one word of the program.
BRANCH, FINISH = range(18, 20)
OTHERWISE = IS_CONSTANT

LIMIT = 1 << 62  # of any value: a larger one is left to Python's integers

_allocate = c_function("PyMem_RawMalloc", 1)
_free = c_function("PyMem_RawFree", 1, types.void)


@native
def _compute(opcode: int, left: int, right: int) -> int:
    """LIMIT stands for a result that is out of range or undefined."""
    if opcode == ADD:
        return left + right
    if opcode == SUBTRACT:
        return left - right
    if opcode == MULTIPLY:
        return left * right if -LIMIT < np.float64(left) * right < LIMIT else LIMIT
    if opcode == DIVIDE:
        return left // right if right else LIMIT
    if opcode == MODULO:
        return left % right if right else LIMIT
    if opcode == SHIFT:
        return left >> right
    if opcode == AND:
        return left & right
    if opcode == OR:
        return left | right
    if opcode == SMALLER:
        return min(right, left)
    if opcode == LARGER:
        return max(right, left)
    if opcode == LESS:
        return left < right
    if opcode == GREATER:
        return left > right
    if opcode == EQUAL:
        return left == right
    if opcode == UNEQUAL:
        return left != right
    if opcode == FLOOR_POWER:
        return 1 << 63 - leading_zeros(left | 1)
    return right


@native
def _follow(code: int, description: int, space: int) -> int:
    """The address of the FINISH that this description leads to, or 0."""
    registers, at, count = words(space), code, 0
    while words(at)[OPCODE] != FINISH:
        instruction = words(at)
        opcode, left, right = instruction[OPCODE], registers[instruction[LEFT]], instruction[RIGHT]
        if opcode == BRANCH:
            if left != right:
                if not instruction[OTHERWISE]:
                    return 0
                at = code + instruction[OTHERWISE] * INSTRUCTION_WORDS * WORD
                continue
        else:
            if not instruction[IS_CONSTANT]:
                right = registers[right]
            if opcode == SELECT:
                result = left if registers[count - 1] else right
            else:
                result = words(description)[right] if opcode == READ else _compute(opcode, left, right)
            if not -LIMIT < result < LIMIT:
                return 0
            registers[count] = result
        at += INSTRUCTION_WORDS * WORD
        count += 1
    return at


def replay(known: int, arguments: int, count: int) -> int:
    """replay(code, registers, description): the program as bytes, or False if the recipe has no path for it."""
    code, description = objects.bytes_data(words(arguments)[0]), objects.bytes_data(words(arguments)[2])
    space = _allocate(objects.as_integer(words(arguments)[1]) * WORD)
    at = _follow(code, description, space) if space else 0
    size = words(at)[LEFT] if at else 0
    program = objects.new_bytes(0, size * WORD) if at else objects.new_bool(0)
    if at and program:
        out = words(objects.bytes_data(program))
        for index in range(size):
            word = words(at + (index + 1) * INSTRUCTION_WORDS * WORD)
            out[index] = word[RIGHT] if word[IS_CONSTANT] else words(space)[word[RIGHT]]
    _free(space)
    return int(program)
