"""Orders a chunk's instructions so that transfers to and from the device run while a stage computes."""

from dataclasses import dataclass, field

from halovae.runtime.planning.instructions import Instruction, Transfer, Wait


@dataclass
class Turn:
    """One stage on one band."""

    fetch: Transfer = field(default_factory=Transfer)  # brings in the inputs that the stage cannot read where they are
    work: list[Instruction] = field(default_factory=list)
    write_back: Transfer = field(default_factory=Transfer)  # takes out the outputs that must not stay in the arena
    exchange: list[Instruction] = field(default_factory=list)  # what comes between this turn and the next


def overlap_transfers(loads: list[Instruction], turns: list[Turn]) -> list[Instruction]:
    """While turn i works, turn i + 1 is fetched and turn i - 1 is written back.

    A turn never fetches what the turn just before it writes back: a cache is for the next chunk, and activations
    leave the device only if there are several bands, so that two turns in a row belong to different bands.
    """
    no_turn = Turn()
    turns_before = [no_turn, *turns[:-1]]
    turns_after = [*turns[1:], no_turn]

    instructions = _start(turns[0].fetch) + loads
    for before, turn, after in zip(turns_before, turns, turns_after, strict=True):
        instructions += _start(after.fetch)
        instructions += _wait(turn.fetch)
        instructions += turn.work
        instructions += _wait(before.write_back)
        instructions += _start(turn.write_back)
        instructions += turn.exchange
    return instructions + _wait(turns[-1].write_back)


def _start(transfer: Transfer) -> list[Instruction]:
    return [transfer] if transfer.pairs else []


def _wait(transfer: Transfer) -> list[Instruction]:
    return [Wait(transfer)] if transfer.pairs else []
