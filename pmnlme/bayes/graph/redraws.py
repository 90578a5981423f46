"""Stop PyMC from mixing draws of a posterior with candidates' effects from their prior.

`sample` keeps many candidates' effects sparse, outside the posterior group, and PyMC's predictive
sampling draws from the prior whatever it does not find there. Such a function can be recognised as
it is compiled: it draws the effects, yet takes some of the model's other variables as inputs. PyMC
has no hook for that which survives ``pm.do``, so PyTensor's is used, once a model has candidates.
"""

from typing import Any

from pytensor.compile import SharedVariable
from pytensor.raise_op import CheckAndRaise

from pmnlme.runtime.pytensor_internals import before_compiling


def guard_redraws(model: Any) -> None:
    """Mark the candidates' variables. The mark is on their op, so it survives ``pm.do``."""
    sparse = [each for each in model.free_RVs if hasattr(each.owner.op, "search")]
    names = [each.name for each in sparse]
    refusal = CheckAndRaise(
        ValueError,
        "The effects of the candidates are not among these draws, so PyMC would take them from "
        "their prior. Use the posterior_predictive group, predict or simulate; or store the "
        f"effects in full, with sample(model, var_names={names}).",
    )
    for each in sparse:
        before_compiling("pmnlme_refuse_redraws", _refuse_redraws)
        each.owner.op.guard = {other.name for other in model.free_RVs} - set(names), refusal


def _refuse_redraws(fgraph: Any) -> None:
    given = {each.name for each in fgraph.inputs if not isinstance(each, SharedVariable)}
    for node in fgraph.apply_nodes:
        others, refusal = getattr(node.op, "guard", (frozenset(), None))
        if refusal is not None and given & others:
            fgraph.change_node_input(
                *fgraph.get_output_client(0), refusal(fgraph.outputs[0], False)
            )
            return
