from pmnlme.data.table import Data
from pmnlme.model.dosing import Doses
from pmnlme.model.model import Model
from pmnlme.model.params import Param
from pmnlme.model.template import Template, template
from pmnlme.likelihood.fit import Fit, fit
from pmnlme.selection.select import select
from pmnlme.selection.stepwise import stepwise
from pmnlme.bayes.verbs import sample, to_pymc
from pmnlme.model.observation import Observation
from pmnlme.model.ode import ode_template
