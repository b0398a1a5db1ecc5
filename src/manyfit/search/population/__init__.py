"""Models that stay in their workers, and change between generations.

evolution       `evolve`, which runs a method: `pbt` or `esgd`
interface       `Population`, which is a list of `member`s
driver          trains, measures and commits one generation after another
stored_state    what the directory keeps of a member, beside its snapshot
rounds          sends the changes of members' states to their trials
state           what a member is, as a value
changes         the least that turns one state into another
population_run  a run whose trials can be replaced
"""

from manyfit.search.population.esgd import ESGD
from manyfit.search.population.evolution import evolve
from manyfit.search.population.interface import Population
from manyfit.search.population.pbt import PBT

__all__ = ["ESGD", "PBT", "Population", "evolve"]
