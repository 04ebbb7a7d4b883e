"""What each fault does to a rank, and to a response that is under way."""

from loadtests.engine.core import EngineCore
from loadtests.engine.faults import Fault
from loadtests.engine.generation import Generation
from loadtests.engine.wire.base import ENGINE_DEAD


def apply_to_core(core: EngineCore, fault: Fault, factor: float) -> None:
    match fault:
        case Fault.HANG | Fault.SPIN:
            core.stop()
        case Fault.GARBAGE:
            core.forced_token = 0
        case Fault.WRONG:
            core.weights = 1
        case Fault.SLOW:
            core.batcher.slowdown = factor / core.options.speed
        case Fault.ABORT:
            core.abort_all()
        case Fault.BLOCK_API:
            core.muted = True
        case Fault.FAIL_TRANSFER:
            core.fails_transfers = True
        case Fault.DROP_EVENTS if core.publisher:
            core.publisher.dropping = True
        case Fault.ENGINE_DEATH:
            core.fails_transfers = True
            for generation in list(core.active):
                generation.fail(ENGINE_DEAD)


def apply_to_response(generation: Generation, faults: set[Fault]) -> None:
    if Fault.BROKEN_HTTP in faults:
        generation.drop()
        generation.connection.write(b"\x00this is not HTTP\r\n\r\n")
    elif Fault.ENDLESS in faults:
        generation.drop()
        generation.connection.flood()
    elif Fault.FREEZE_STREAM in faults and generation.params.stream:
        generation.drop()
        faults.discard(Fault.FREEZE_STREAM)


def heal_core(core: EngineCore) -> None:
    core.forced_token, core.weights, core.fails_transfers = None, 0, False
    if core.publisher:
        core.publisher.dropping = False
    core.batcher.slowdown = 1 / core.options.speed
