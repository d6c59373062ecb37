"""Runs a kernel's thread blocks, warps and branches."""

import functools
from collections import defaultdict

import numpy as np

from . import source
from .arithmetic import LANES, PREDICATE, U32
from .instructions import COLLECTIVE, Operands, function_of
from .memory import Fault, Global, Shared


class Program:
    def __init__(self, ptx, name):
        self.entry = source.entry(ptx, name)
        self.step = functools.cache(self._step)

    def _step(self, counter):
        """The statement, its guard and its function, made when a warp first comes here."""
        statement = self.entry.statements[counter]
        operands = Operands(statement, self.entry.symbols)
        guard = statement.guard and operands.reader(statement.guard, PREDICATE)
        if statement.name == "bar":
            return statement, guard, [operands.reader(text, U32) for text in statement.operands]
        return (
            statement,
            guard,
            None if statement.name in ("bra", "ret") else function_of(statement, operands),
        )


class Parameters:
    def __init__(self, packed):
        self.data = np.frombuffer(packed, np.uint8)

    def read(self, addresses, size, warp):
        return self.data[addresses[:, None] + np.arange(size)]


class Warp:
    def __init__(self, index, spaces, special):
        self.index, self.spaces = index, spaces
        special = special | {"%tid.x": 32 * index + LANES, "%laneid": LANES}
        self.registers = {name: np.full(32, value, U32) for name, value in special.items()}
        self.copies = [[]]  # in groups, of which the last is still open

    def finish_copies(self, left=0):
        while len(self.copies) > left:
            for places, values in self.copies.pop(0):
                self.spaces["shared"].write(places, values, self.index)
        self.copies = self.copies or [[]]

    def run(self, program):
        """Yields at each barrier its number, and the threads that it waits for if not all."""
        paths = {0: np.full(32, True)}  # the lanes that stand at each statement
        statements, labels = program.entry.statements, program.entry.labels
        while paths:
            ready = [at for at in paths if len(paths) == 1 or statements[at].name not in COLLECTIVE]
            if not ready:
                raise Fault("the lanes of a warp wait at different collective instructions")
            lanes = paths.pop(counter := min(ready))
            whole = lanes.all()
            while True:
                statement, guard, function = program.step(counter)
                taking = lanes & guard(self) if guard else lanes
                counter += 1
                if function is None:
                    target = labels[statement.operands[0]] if statement.name == "bra" else None
                    following = (target, taking), (counter, lanes & ~taking)
                    break
                if statement.name == "bar":
                    if statement.modifiers == ("sync",):
                        yield tuple(int(read(self)[0]) for read in function)
                elif not guard or taking.any():
                    function(self, None if whole and not guard else taking)
                if paths:
                    following = ((counter, lanes),)
                    break
            for target, moved in following:
                if target is not None and moved.any():
                    paths[target] = paths.get(target, False) | moved


def _run_block(program, warps, shared):
    ready, waiting = [warp.run(program) for warp in warps], defaultdict(list)
    while ready:
        for warp in ready:
            if (barrier := next(warp, None)) is not None:
                waiting[barrier].append(warp)
        alive = sum(map(len, waiting.values()))
        full = [key for key, those in waiting.items() if 32 * len(those) == (*key, 32 * alive)[1]]
        ready = [warp for key in full for warp in waiting.pop(key)]
        shared.barrier()
    if waiting:
        raise Fault(f"warps wait for ever at the barriers {list(waiting)}")


def launch(program, packed, spans, *, blocks, threads, shared_bytes):
    """`packed` is the kernel's one argument, and `spans` the addresses that it may use."""
    if threads % 32 or not 0 < threads <= program.entry.most_threads or blocks < 1:
        raise Fault(f"the kernel cannot start as {blocks} blocks of {threads} threads")
    spaces = {"global": Global(spans), "param": Parameters(packed)}
    with np.errstate(all="ignore"):
        for block in range(blocks):
            shared = Shared(program.entry.dynamic_shared + shared_bytes)
            special = {"%ctaid.x": block, "%nctaid.x": blocks, "%ntid.x": threads}
            warps = [Warp(index, spaces | {"shared": shared}, special) for index in range(threads // 32)]
            _run_block(program, warps, shared)
