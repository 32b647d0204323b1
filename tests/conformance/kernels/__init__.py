"""Kernels that people write, as they would write them, with NumPy's answers."""

from tests.conformance.kernels.data import DATA
from tests.conformance.kernels.imaging import IMAGING
from tests.conformance.kernels.learning import LEARNING
from tests.conformance.kernels.simulation import SIMULATION

KERNELS = [*LEARNING, *IMAGING, *SIMULATION, *DATA]
