"""Models that stay in their workers, and change between generations.

evolution   `evolve`, which runs a method: `pbt` or `esgd`
interface   `Population`, which is a list of `member`s
breeder     their generations
    notes       what the directory keeps of those
rounds      the members' states, and the rounds that bring their trials in line with them
    state       what a member is, as a value
    changes     the least that turns one state into another
residence   a run whose trials can be replaced
"""

from manyfit.search.population.esgd import ESGD
from manyfit.search.population.evolution import evolve
from manyfit.search.population.interface import Population
from manyfit.search.population.pbt import PBT

__all__ = ["ESGD", "PBT", "Population", "evolve"]
