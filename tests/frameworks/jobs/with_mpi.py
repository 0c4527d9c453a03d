"""Two ranks under `mpirun`. One that waits spins, and one that raises stays in MPI_Finalize."""

import work
from mpi4py import MPI

world = MPI.COMM_WORLD
for number in range(work.STEPS):
    work.step(number, may_fail=world.rank == 1)
    world.allreduce(number)
